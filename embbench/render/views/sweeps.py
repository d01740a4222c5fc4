"""A sweep's cases, grouped by the swept values."""

from collections import defaultdict

from embbench.render.views.ordering import by_phase
from embbench.report.records import Case, Report
from embbench.workload.sweeps import swept_name

Line = tuple[str, ...]  # the other swept values, the backend and the phase


def sweeps_of(report: Report) -> dict[str, list[Case]]:
    """The cases of each swept workload, under its name without the swept values."""
    sweeps = defaultdict(list)
    for case in report.cases:
        if report.workloads[case.workload].swept:
            sweeps[unswept_name(report, case.workload)].append(case)
    return sweeps


def unswept_name(report: Report, workload: str) -> str:
    swept = report.workloads[workload].swept
    return workload.removesuffix(swept_name("", swept)) if swept else workload


def pivot(report: Report, cases: list[Case]) -> tuple[list[str], dict[Line, dict[str, Case]]]:
    """The swept fields, and each line's cases by the value of the last one."""
    fields = list(report.workloads[cases[0].workload].swept)
    lines: dict[Line, dict[str, Case]] = defaultdict(dict)
    for case in by_phase(cases):
        *others, last = report.workloads[case.workload].swept.values()
        lines[*others, case.backend, case.phase][last] = case
    return fields, lines
