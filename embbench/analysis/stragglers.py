"""The rank that the others wait for, if one stands out from the noise."""

from dataclasses import astuple
from statistics import NormalDist, mean

import numpy as np

from embbench.report.records import Case, RankTimes, Straggler
from embbench.workload.summary import Sharding

_ERROR_RATE = 0.025  # of naming one of several even ranks
LEAST_SAVING = 0.02  # as a share of the case's time
# A few processes say little about their own noise, and one says nothing. So the measured variance
# is pooled with that of a noisy machine, which counts as this many degrees of freedom.
_PRIOR_SD = 0.25  # in logs
_PRIOR_DEGREES = 4
_SHORTEST_US = 1e-3  # keeps the logarithm finite for a rank that owns no table


def typical_times(case: Case) -> list[RankTimes]:
    """Each rank's medians over the processes."""
    times_us = [list(map(astuple, process)) for process in case.ranks]
    return [RankTimes(*medians) for medians in np.median(times_us, axis=0).tolist()]


def slowest_rank(case: Case) -> int:
    """By its lookups, whether or not it stands out."""
    return int(np.argmax([times.lookup_us for times in typical_times(case)]))


def balance_would_save_us(case: Case) -> float:
    """Perfect balance gives every rank the mean lookup time, and leaves the exchange as it is."""
    lookups = [times.lookup_us for times in typical_times(case)]
    return round(max(lookups) - mean(lookups), 3)


def find_straggler(case: Case, sharding: Sharding) -> Straggler | None:
    """The rank with the longest lookup, or None if it does not stand out."""
    if not (slowest_in := stands_out_in(case)):
        return None
    rank = slowest_rank(case)
    features = sharding.ranks[rank].heaviest_features
    return Straggler(rank, slowest_in, features, balance_would_save_us(case))


def stands_out_in(case: Case) -> int:
    """In how many processes the slowest rank was the slowest, or 0 unless it stands out.

    That is a one-sided test of its lead over the median of the others, in logs.
    """
    rank = slowest_rank(case)
    lookups_us = [[rank_times.lookup_us for rank_times in process] for process in case.ranks]
    slowest_in = sum(process[rank] == max(process) for process in lookups_us)
    times = np.log(np.maximum(lookups_us, _SHORTEST_US))
    processes, ranks = times.shape
    if balance_would_save_us(case) < LEAST_SAVING * case.time_us or slowest_in <= processes / 2:
        return 0
    # The median, so that one idle rank does not make all the others look slow.
    lead = np.mean(times[:, rank] - np.median(np.delete(times, rank, axis=1), axis=1))
    # The noise is what is left without each process's level and each rank's.
    within_process = times - times.mean(axis=1, keepdims=True)
    squares = np.sum((within_process - within_process.mean(axis=0)) ** 2)
    degrees = (processes - 1) * (ranks - 1) + _PRIOR_DEGREES
    variance = (squares + _PRIOR_DEGREES * _PRIOR_SD**2) / degrees
    # Any rank could have come out slowest, so they share the error rate.
    quantile = NormalDist().inv_cdf(1 - _ERROR_RATE / ranks)
    return (
        slowest_in if lead > quantile * np.sqrt(variance * ranks / (ranks - 1) / processes) else 0
    )
