"""A time and its interval, from the medians of processes."""

from collections.abc import Sequence
from statistics import median

from embbench.report.records import Case, Interval

_CONFIDENCE = 0.95


def process_medians(case: Case) -> list[float]:
    return [median(samples) for samples in case.samples_us]


def median_interval(medians: Sequence[float]) -> Interval | None:
    """The narrowest pair of order statistics that holds the true median with 95% confidence.

    It assumes nothing about the distribution. Too few processes give their range: five, at 94%.
    """
    count = len(medians)
    if count < 2:
        return None
    from scipy.stats import binom  # slow to import

    # How many processes fall below the true median is binomial.
    below = binom(count, 0.5)
    trimmed = max(0, int(below.ppf((1 - _CONFIDENCE) / 2)) - 1)
    confidence = 1 - 2 * float(below.cdf(trimmed))
    ordered = sorted(medians)
    return Interval(round(ordered[trimmed], 4), round(ordered[-1 - trimmed], 4), confidence)
