"""The ratio of two times, its interval, and its verdict. The arithmetic is on logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Literal, Self

import numpy as np
from scipy.special import stdtrit

from embbench.analysis.times import process_medians
from embbench.report.records import CONTROL, CPU_PROBE, Case
from embbench.workload.draws import Floats

ERROR_RATE = 0.05  # for all the intervals of one comparison together
# When the whole machine is slow, the probes slow down too. A kernel that is bound by the processor
# slows less than they do, and one that is bound by the caches more: in logs, by these factors.
_SENSITIVITIES = (0.75, 2.25)
# All processes of one run share an offset, which their spread does not show, however small it is.
# This is its sd on a shared machine, in logs, once the machine's speed is taken out: by the
# controls between the samples, or by the few probes that are all that other reports have.
_BETWEEN_RUN_SD = 0.07
_BETWEEN_RUN_SD_WITHOUT_CONTROLS = 0.10
_FEWEST_DEGREES_TO_MEASURE_IT = 4
# Waits for a core are not in the times, but the caches cool during them, which the controls do not
# show. A run that waited for this share of its time or more may read this much slower.
_CROWDED_SHARE, _MOST_FROM_CROWDING = 0.5, math.log(1.25)
_TRIMMED_SHARE = 0.2
_FEWEST_SERVERS_TO_TRIM = 10

Samples = Sequence[Sequence[float]]  # of each process
Verdict = Literal[
    "slower", "faster", "unchanged", "inconclusive", "missing", "new", "fixed", "failed"
]


@dataclass(frozen=True)
class Estimate:
    ratio: float  # head over base
    low: float | None = None
    high: float | None = None
    processes: int = 1  # on the side with fewer
    noise: float = 0.0  # half the interval's width, in logs
    # The ratio if the kernel follows the probes exactly, and less any crowding of head.
    corrected: float | None = None
    least: float | None = None  # the ratio, with as much put down to the machine as could be
    is_paired: bool = False

    @property
    def with_ends(self) -> tuple[float, float | None, float | None]:
        return self.ratio, self.low, self.high


@dataclass(frozen=True)
class Run:
    """One case in one report."""

    times: Floats  # the log of each process's median
    probes: dict[str, Floats]  # the log of each process's probe, by name
    crowding: float = 0.0  # how much slower it may read for its waits for a core, in logs

    @classmethod
    def of(cls, case: Case) -> Self:
        medians = process_medians(case)
        probes = {
            name: np.log(times_us)
            for name, times_us in case.probes_us.items()
            if len(times_us) == len(medians)
        }
        crowded = np.clip(np.array(case.core_wait_share or [0]) / _CROWDED_SHARE, 0, 1)
        return cls(np.log(medians), probes, _MOST_FROM_CROWDING * float(crowded.mean()))

    def typical_us(self) -> float:
        return math.exp(self.times.mean())

    def levels(self, probes: Sequence[str]) -> Floats:
        """Each process's log time, less how slow the machine was for it by these probes."""
        return self.times - sum(self.probes[name] / len(probes) for name in probes)


def error_rate_of_each(intervals: int, analyses: int = 1) -> float:
    """Bonferroni's split, over the intervals and the times that each is judged."""
    return ERROR_RATE / max(1, intervals) / analyses


def shared_probes(runs: Sequence[Run]) -> list[str]:
    """The controls if every run has them, and else the probes that every run has."""
    names = set.intersection(*(set(run.probes) for run in runs))
    return [CONTROL] if CONTROL in names else sorted(names)


def unpaired(base: Sequence[Run], head: Sequence[Run], error_rate: float) -> Estimate:
    """An interval for times over their probes, in which the unit is the run.

    It always reaches the plain ratio too, so the probes can clear a commit but never call it
    slower alone. Where one side was more crowded, it reaches further in that side's favour.
    """
    probes = shared_probes([*base, *head])
    change, shift, crowding = (_means(head, probes) - _means(base, probes)).tolist()
    sides = [[run.levels(probes) for run in runs] for runs in (base, head)]
    if (fewest := min(sum(map(len, side)) for side in sides)) < 2:
        return Estimate(math.exp(change))
    has_few_probes = CPU_PROBE in probes or "gather" in probes  # the second is in older reports
    assumed_sd = _BETWEEN_RUN_SD_WITHOUT_CONTROLS if has_few_probes else _BETWEEN_RUN_SD
    variance, degrees = _variance_of_a_run(sides, assumed_sd)
    variance *= 1 / len(base) + 1 / len(head)
    noise = float(stdtrit(degrees, 1 - error_rate / 2)) * math.sqrt(variance)
    by_the_machine = [shift * sensitivity for sensitivity in _SENSITIVITIES]
    least = change - max(by_the_machine) - max(crowding, 0)
    most = change - min(by_the_machine) - min(crowding, 0)
    low, high = min(least - noise, change), max(most + noise, change)
    ratio, low, high, least = map(finite_exp, (change, low, high, least))
    corrected = ratio / math.exp(shift) / math.exp(max(crowding, 0))
    return Estimate(ratio, low, high, fewest, noise, corrected, least)


def _means(runs: Sequence[Run], probes: Sequence[str]) -> Floats:
    """One side's time, the machine's part in that, and its crowding. Each run counts once, however
    many processes it has.
    """
    time = fmean(run.times.mean() for run in runs)
    return np.array([time, time - mean_level(runs, probes), fmean(run.crowding for run in runs)])


def mean_level(runs: Sequence[Run], probes: Sequence[str]) -> float:
    return fmean(run.levels(probes).mean() for run in runs)


def _variance_of_a_run(sides: list[list[Floats]], assumed_sd: float) -> tuple[float, float]:
    """Of one run's mean, with its degrees of freedom: measured if there are runs enough. A side is
    the levels of each of its runs.
    """
    runs = list(chain(*sides))
    within_degrees = sum(len(levels) - 1 for levels in runs)
    within = sum(map(squares, runs)) / max(1, within_degrees)
    from_processes = within * fmean(1 / len(levels) for levels in runs)
    between_degrees = len(runs) - len(sides)
    measured = sum(squares([levels.mean() for levels in side]) for side in sides) / max(
        1, between_degrees
    )
    if between_degrees >= _FEWEST_DEGREES_TO_MEASURE_IT:
        return max(measured, from_processes), between_degrees
    variance = max(assumed_sd**2 + from_processes, measured)
    if not from_processes:
        return variance, math.inf
    return variance, within_degrees * (variance / from_processes) ** 2


def squares(values: Floats | list[float]) -> float:
    """Their sum, around the mean."""
    return float(np.var(values)) * len(values)


def paired(base: Samples, head: Samples, error_rate: float, pairs_per_server: int = 1) -> Estimate:
    """Tukey and McLaughlin's interval for a trimmed mean, in which the unit is the fork server.

    Each pair of processes gives the median ratio of samples taken in turn, and a server the mean of
    its pairs. Trimming keeps one outlying server from deciding.
    """
    by_pair = [
        np.median(np.log(after[: len(before)]) - np.log(before[: len(after)]))
        for before, after in zip(base, head, strict=False)
    ]
    starts = range(0, len(by_pair), pairs_per_server)
    ratios = np.array([np.mean(by_pair[start : start + pairs_per_server]) for start in starts])
    count = len(ratios)
    trimmed = int(_TRIMMED_SHARE * count) if count >= _FEWEST_SERVERS_TO_TRIM else 0
    kept = np.sort(ratios)[trimmed : count - trimmed]
    centre = float(kept.mean())
    if count < 2:
        return Estimate(math.exp(centre))
    winsorized = ratios.clip(kept[0], kept[-1])
    standard_error = math.sqrt(squares(winsorized) / len(kept) / (len(kept) - 1))
    noise = float(stdtrit(len(kept) - 1, 1 - error_rate / 2)) * standard_error
    ratio, low, high = map(finite_exp, (centre, centre - noise, centre + noise))
    return Estimate(ratio, low, high, len(by_pair), noise)


def finite_exp(logarithm: float) -> float:
    """Finite, since two processes can give an interval wider than a float."""
    return math.exp(max(-30.0, min(logarithm, 30.0)))


def judge(estimate: Estimate, tolerance: float) -> Verdict:
    if estimate.low is None or estimate.high is None:
        return "inconclusive"
    if estimate.low > 1 + tolerance:
        return "slower"
    if estimate.high < 1 - tolerance:
        return "faster"
    return "unchanged" if estimate.high <= 1 + tolerance else "inconclusive"
