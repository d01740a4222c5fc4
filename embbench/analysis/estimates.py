"""The ratio of two times, with an interval.

The unit is the process, and the arithmetic is on logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

from embbench.analysis.summary import process_medians
from embbench.report.records import Case
from embbench.workload.draws import Floats

# Before the data say otherwise, a kernel slows with the machine as the probes do, give or take this
# share.
_SENSITIVITY, _SENSITIVITY_SD = 1.0, 0.35
# All processes of one run share an offset, which their spread does not show. On a shared machine
# its sd, in logs, was about 0.04; on a quieter one it is taken to shrink with the noise that can be
# seen.
_BETWEEN_RUN_SD = 0.04
_BETWEEN_RUN_SD_PER_NOISE = 0.7
_TRIMMED_SHARE = 0.2
_FEWEST_PAIRS_TO_TRIM = 10


@dataclass(frozen=True)
class Estimate:
    ratio: float  # head over base
    low: float | None = None
    high: float | None = None
    processes: int = 1  # on the side with fewer
    noise: float = 0.0  # half the interval's width, in logs
    machine_shift: float | None = None  # the probes' own ratio


@dataclass(frozen=True)
class Run:
    """One case in one report."""

    medians_us: list[float]
    times: Floats  # the log of each process's median
    probes: Floats | None  # the mean log of each process's probes

    @classmethod
    def of(cls, case: Case) -> Self:
        medians = process_medians(case)
        probes = [times for times in case.probes_us.values() if len(times) == len(medians)]
        return cls(medians, np.log(medians), np.log(probes).mean(axis=0) if probes else None)

    def typical_us(self) -> float:
        return math.exp(self.times.mean())

    def level(self) -> float:
        """The log time, less the machine's assumed part in it."""
        return float(
            np.mean(self.times if self.probes is None else self.times - _SENSITIVITY * self.probes)
        )


def unpaired(base: Sequence[Run], head: Sequence[Run], error_rate: float) -> Estimate:
    """Welch's interval, on times from which the probes' share is removed by regression.

    The interval always reaches the plain ratio too, so the correction can clear a commit but never
    call it slower alone.
    """
    has_probes = all(run.probes is not None for run in (*base, *head))
    sides = [_Sample(runs, has_probes) for runs in (base, head)]
    change = float(sides[1].times.mean() - sides[0].times.mean())
    shift = float(sides[1].probes.mean() - sides[0].probes.mean())
    if (fewest := min(len(side.times) for side in sides)) < 2:
        return Estimate(math.exp(change))
    slope, slope_variance = _sensitivity(sides)
    between_run_sd = min(
        _BETWEEN_RUN_SD,
        _BETWEEN_RUN_SD_PER_NOISE
        * max(abs(shift), *(float(side.times.std(ddof=1)) for side in sides)),
    )
    variances = [side.variance_of_mean(slope, between_run_sd) for side in sides]
    spread = sum(
        variance**2 / (len(side.times) - 1) for variance, side in zip(variances, sides, strict=True)
    )
    quantile = stdtrit(sum(variances) ** 2 / spread if spread else math.inf, 1 - error_rate / 2)
    noise = float(quantile) * math.sqrt(sum(variances) + shift**2 * slope_variance)
    centre = change - slope * shift
    low, high = min(centre - noise, change), max(centre + noise, change)
    return Estimate(
        _exp(change), _exp(low), _exp(high), fewest, noise, math.exp(shift) if has_probes else None
    )


class _Sample:
    """The processes of one side."""

    def __init__(self, runs: Sequence[Run], has_probes: bool) -> None:
        self.times = np.concatenate([run.times for run in runs])
        probes = [run.probes for run in runs if run.probes is not None]
        self.probes = np.concatenate(probes) if has_probes else np.zeros_like(self.times)
        self._run_ends = np.cumsum([len(run.times) for run in runs])

    def variance_of_mean(self, slope: float, between_run_sd: float) -> float:
        residuals = self.times - slope * self.probes
        variance = float(residuals.var(ddof=1)) / len(residuals) + between_run_sd**2 / len(
            self._run_ends
        )
        if len(self._run_ends) == 1:
            return variance
        # Pooled runs are no more certain than their means agree.
        means = [part.mean() for part in np.split(residuals, self._run_ends[:-1])]
        return max(variance, float(np.var(means, ddof=1)) / len(means))


def _sensitivity(sides: Sequence[_Sample]) -> tuple[float, float]:
    """How the time follows the probes within each side, weighed against the assumption above; and
    its variance.
    """
    times = np.concatenate([side.times - side.times.mean() for side in sides])
    probes = np.concatenate([side.probes - side.probes.mean() for side in sides])
    moved, followed = float(probes @ probes), float(probes @ times)
    if moved < 1e-12 or len(times) < 6:
        return _SENSITIVITY, _SENSITIVITY_SD**2
    unexplained = max(float(times @ times) - followed**2 / moved, 1e-12) / (len(times) - 3)
    variance = 1 / (moved / unexplained + _SENSITIVITY_SD**-2)
    return variance * (followed / unexplained + _SENSITIVITY * _SENSITIVITY_SD**-2), variance


def paired(base: Case, head: Case, error_rate: float) -> Estimate:
    """Tukey and McLaughlin's interval for the trimmed mean of the pairs' ratios.

    Each pair of processes gives the median ratio of samples taken in turn. Trimming keeps one
    outlying pair from deciding.
    """
    from scipy import stats  # slow to import

    pairs = zip(base.samples_us, head.samples_us, strict=False)
    ratios = np.array([_median_log_ratio(before, after) for before, after in pairs])
    count = len(ratios)
    share = _TRIMMED_SHARE if count >= _FEWEST_PAIRS_TO_TRIM else 0.0
    centre = float(stats.trim_mean(ratios, share))
    if count < 2:
        return Estimate(math.exp(centre))
    # mstats.trimmed_mean_ci uses the large-sample standard error, which is smaller for few pairs.
    kept = len(stats.trimboth(ratios, share))
    squares = count * float(stats.mstats.winsorize(ratios, (share, share)).var())
    standard_error = math.sqrt(squares / kept / (kept - 1))
    noise = float(stats.t.isf(error_rate / 2, kept - 1)) * standard_error
    return Estimate(_exp(centre), _exp(centre - noise), _exp(centre + noise), count, noise)


def _median_log_ratio(before: Sequence[float], after: Sequence[float]) -> float:
    turns = min(len(before), len(after))
    return float(np.median(np.log(after[:turns]) - np.log(before[:turns])))


def _exp(logarithm: float) -> float:
    """Finite, since two processes can give an interval wider than a float."""
    return math.exp(max(-30.0, min(logarithm, 30.0)))
