"""The order in which views list cases."""

from collections.abc import Sequence

from embbench.report.records import Case


def by_phase(cases: Sequence[Case]) -> list[Case]:
    """Each phase's cases together, with the phases in order of first appearance."""
    phases = list(dict.fromkeys(case.phase for case in cases))
    return sorted(cases, key=lambda case: phases.index(case.phase))
