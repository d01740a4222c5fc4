"""The geometric mean of a comparison's ratios, with an interval."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np

from embbench.analysis.compare.case_comparison import CaseComparison
from embbench.analysis.stats.estimates import (
    error_rate_of_each,
    finite_exp,
    log_ratios_of_pairs,
    over_servers,
)
from embbench.analysis.stats.metrics import by_metric
from embbench.report.records import Case, Pairing


@dataclass(frozen=True)
class GeometricMean:
    cases: int
    ratio: float
    low: float | None
    high: float | None


def geometric_mean_of(cases: Sequence[CaseComparison]) -> GeometricMean | None:
    """Its ends are the means of the cases' ends, which allows for any correlation."""
    judged = _with_a_ratio(cases)
    if len(judged) < 2:
        return None
    ratio = geometric_mean(case.ratio or 1 for case in judged)
    ends = [(case.low, case.high) for case in judged if case.low and case.high]
    if len(ends) < len(judged):
        return GeometricMean(len(judged), ratio, None, None)
    low, high = map(geometric_mean, zip(*ends, strict=True))
    return GeometricMean(len(judged), ratio, low, high)


def paired_geometric_mean(
    cases: Sequence[CaseComparison], sides: Mapping[str, tuple[Case, Case]], pairing: Pairing
) -> GeometricMean | None:
    """Each server gives a mean over the cases, so their correlation is measured and not assumed.

    `sides` has base and head by case id. Only the pairs that every case took part in count.
    """
    mean = geometric_mean_of(cases)
    if mean is None or mean.low is None:
        return mean
    by_case = [
        log_ratios_of_pairs(*(by_metric(side, case.metric).samples_us for side in sides[case.id]))
        for case in _with_a_ratio(cases)
    ]
    shared = min(map(len, by_case))
    by_pair = np.mean([ratios[:shared] for ratios in by_case], axis=0)
    error_rate = error_rate_of_each(1, pairing.looks)
    noise = over_servers(by_pair, error_rate, pairing.pairs_per_server).noise
    reach = finite_exp(noise)
    return GeometricMean(mean.cases, mean.ratio, mean.ratio / reach, mean.ratio * reach)


def _with_a_ratio(cases: Sequence[CaseComparison]) -> list[CaseComparison]:
    """By call time, where both times were judged."""
    return [(case.metrics or [case])[0] for case in cases if case.ratio]
