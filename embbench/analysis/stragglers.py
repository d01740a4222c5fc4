"""The rank that the others wait for."""

from statistics import mean, median

from embbench.report.records import Case, RankTimes, Straggler
from embbench.workload.summary import Sharding


def typical_times(case: Case) -> list[RankTimes]:
    """Each rank's medians over the processes."""
    return [
        RankTimes(
            median(one.lookup_us for one in processes),
            median(one.exchange_us for one in processes),
            median(one.waiting_us for one in processes),
        )
        for processes in zip(*case.ranks, strict=True)
    ]


def find_straggler(case: Case, sharding: Sharding) -> Straggler:
    """Perfect balance gives every rank the mean lookup time, and leaves the exchange as it is."""
    lookups = [times.lookup_us for times in typical_times(case)]
    rank = lookups.index(max(lookups))
    slowest_in = sum(
        process[rank].lookup_us == max(one.lookup_us for one in process) for process in case.ranks
    )
    return Straggler(
        rank,
        slowest_in,
        sharding.ranks[rank].heaviest_features,
        round(max(lookups) - mean(lookups), 3),
    )
