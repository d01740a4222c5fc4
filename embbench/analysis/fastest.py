"""Which backend is fastest, where several did the same work."""

from collections import defaultdict
from collections.abc import Iterable

from embbench.report.records import Case, Interval

# Two intervals must lie this far apart. The processes of one case can be off together by a few
# percent, and the ranges of two or three processes often miss each other by chance.
_CLEAR_GAP = 1.05
_CLEAR_GAP_OF_FEW = 1.5
_ENOUGH_CONFIDENCE = 0.9  # which five processes reach


def same_work(cases: Iterable[Case]) -> dict[tuple[str, str], list[Case]]:
    """The timed cases, by workload and phase."""
    groups = defaultdict(list)
    for case in cases:
        if case.is_timed:
            groups[case.workload, case.phase].append(case)
    return groups


def fastest_backends(cases: Iterable[Case]) -> dict[tuple[str, str], Case | None]:
    """By workload and phase. None where the lead is within the noise."""
    winners = {}
    for key, group in same_work(cases).items():
        first, *others = sorted(group, key=lambda case: case.median_us or 0)
        if others:
            leads = all(is_clearly_below(first.interval, other.interval) for other in others)
            winners[key] = first if leads else None
    return winners


def is_clearly_below(lower: Interval | None, higher: Interval | None) -> bool:
    if lower is None or higher is None:
        return False
    are_enough = min(lower.confidence, higher.confidence) >= _ENOUGH_CONFIDENCE
    return higher.low_us > lower.high_us * (_CLEAR_GAP if are_enough else _CLEAR_GAP_OF_FEW)
