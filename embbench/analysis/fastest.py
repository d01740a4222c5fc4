"""Which backend is fastest, where several did the same work."""

from collections import defaultdict
from collections.abc import Iterable

from embbench.report.records import Case


def fastest_backends(cases: Iterable[Case]) -> dict[tuple[str, str], Case | None]:
    """By workload and phase. None where the two quickest intervals overlap, or are lacking."""
    compared = defaultdict(list)
    for case in cases:
        if case.is_timed:
            compared[case.workload, case.phase].append(case)
    found = {}
    for key, group in compared.items():
        first, *others = sorted(group, key=lambda case: case.median_us or 0)
        if others:
            found[key] = first if all(_is_clearly_before(first, one) for one in others) else None
    return found


def _is_clearly_before(one: Case, other: Case) -> bool:
    return bool(one.interval and other.interval and one.interval.high_us < other.interval.low_us)
