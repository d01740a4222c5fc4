"""A time and its interval, from the medians of processes."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median, stdev

from embbench.report.records import Case, Interval

_CONFIDENCE = 0.95
_QUIET_SPREAD = 0.01


def process_medians(case: Case) -> list[float]:
    return [median(samples) for samples in case.samples_us]


def median_interval(medians: Sequence[float]) -> Interval | None:
    """The narrowest pair of order statistics that holds the true median with 95% confidence.

    It assumes nothing about the distribution. Too few processes give their range: five, at 94%.
    """
    count = len(medians)
    if count < 2:
        return None
    # How many processes fall below the true median is binomial. SciPy is too slow to import here.
    chances = (math.comb(count, below) / 2**count for below in range(count // 2))
    confidences = [1 - 2 * at_most for at_most in accumulate(chances)]
    trimmed = max(0, sum(confidence > _CONFIDENCE for confidence in confidences) - 1)
    confidence = confidences[trimmed]
    ordered = sorted(medians)
    return Interval(round(ordered[trimmed], 4), round(ordered[-1 - trimmed], 4), confidence)


def steady_error(processes: Sequence[Sequence[float]]) -> float:
    """Half the relative spread of the processes' medians, which is what sets a case's interval.

    Until two processes show that spread, it is taken to be as small as on a quiet machine.
    """
    if len(processes) < 2:
        return _QUIET_SPREAD / 2
    return stdev(math.log(median(samples)) for samples in processes) / 2
