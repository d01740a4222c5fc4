"""Reports cut down to some cases, or with a workload under another name."""

from collections.abc import Sequence
from dataclasses import replace

from embbench.analysis.compare.differences import work
from embbench.analysis.models import model_times
from embbench.patterns import CaseFilter
from embbench.report.records import Report


def narrowed(report: Report, cases: CaseFilter) -> Report:
    if not cases.patterns:
        return report
    kept = [case for case in report.cases if cases.keeps(case.id)]
    names = {case.workload for case in kept}
    workloads = {name: record for name, record in report.workloads.items() if name in names}
    report = replace(report, cases=kept, workloads=workloads)
    return replace(report, models=model_times(report))


def renames(base: Sequence[Report], head: Sequence[Report]) -> dict[str, str]:
    """Head's name for each workload that only base has, where just one has the same work."""
    before, after = (
        {name: work(record) for report in side for name, record in report.workloads.items()}
        for side in (base, head)
    )
    gone, new = before.keys() - after.keys(), after.keys() - before.keys()
    new_name_of = {}
    for old_name in sorted(gone):
        new_names = [name for name in new if after[name] == before[old_name]]
        is_only_one = sum(before[name] == before[old_name] for name in gone) == 1
        if is_only_one and len(new_names) == 1:
            new_name_of[old_name] = new_names[0]
    return new_name_of


def renamed(report: Report, new_names: dict[str, str]) -> Report:
    cases = []
    for case in report.cases:
        name = new_names.get(case.workload, case.workload)
        cases.append(replace(case, workload=name, id=name + case.id.removeprefix(case.workload)))
    workloads = {new_names.get(name, name): record for name, record in report.workloads.items()}
    return replace(report, cases=cases, workloads=workloads)
