"""Which case of base is set against which case of head."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from embbench.analysis.compare.comparable import Side, pairings, work
from embbench.analysis.compare.totals import Total, calls_in, with_totals
from embbench.analysis.summary import without_copies
from embbench.errors import UserError
from embbench.lists import grouped
from embbench.patterns import chosen_ids
from embbench.report.records import Case, Report, WorkloadRecord


@dataclass(frozen=True)
class Match:
    """One case, from each report that has it."""

    base: list[Case] = field(default_factory=list)
    head: list[Case] = field(default_factory=list)
    declined: list[Case] = field(default_factory=list)  # by either side, and so in neither above

    @property
    def cases(self) -> list[Case]:
        return [*self.head, *self.base, *self.declined]

    @property
    def id(self) -> str:
        return self.cases[0].id


def aligned(base: Side, head: Side, patterns: Sequence[str]) -> tuple[Side, Side]:
    """The sides with the cases that are to be judged, under head's names."""
    base, head = (replace(side, reports=without_copies(side.reports)) for side in (base, head))
    renames = _renames(base, head)
    reports = [_renamed(report, renames, head.workloads) for report in base.reports]
    base = Side(base.label, reports, renames)

    def changed(change: Callable[[Report], Report]) -> list[Side]:
        return [replace(side, reports=list(map(change, side.reports))) for side in (base, head)]

    by_plans = any(pairing.assigns == "plan" for pairing in pairings(base, head))
    base, head = changed(_only_totals if by_plans else with_totals)
    if patterns:
        chosen = chosen_ids(patterns, [case.id for case in head.cases + base.cases])
        # Between two backends, a case that is named brings its counterpart.
        ids = [{case.id for case in match.cases} for match in matches(base, head)]
        kept = {name for names in ids if names & chosen for name in names}
        base, head = changed(lambda report: narrowed(report, kept))
    return base, head


def matches(base: Side, head: Side) -> list[Match]:
    """Cases go by their ids, except that between two backend: sides the backend does not count."""
    by_backend = {pairing.kind for pairing in pairings(base, head)} == {"backend"}
    found: dict[object, Match] = defaultdict(Match)
    for side in (base, head):
        for case in side.cases:
            match = found[(case.workload, case.phase) if by_backend else case.id]
            if case.status == "unsupported":
                match.declined.append(case)
            else:
                (match.base if side is base else match.head).append(case)
    return list(found.values())


def narrowed(report: Report, case_ids: Collection[str]) -> Report:
    kept = [case for case in report.cases if case.id in case_ids]
    names = {call.workload for case in kept for call in calls_in(case)}
    workloads = {name: record for name, record in report.workloads.items() if name in names}
    return replace(report, cases=kept, workloads=workloads)


def _renames(base: Side, head: Side) -> dict[str, str]:
    """Head's name for each workload that only base has, where just one has the same work."""
    before, after = base.workloads, head.workloads
    gone = grouped(sorted(before.keys() - after), lambda name: str(work(before[name])))
    new = grouped(after.keys() - before, lambda name: str(work(after[name])))
    return {
        old[0]: new[key][0] for key, old in gone.items() if len(old) == len(new.get(key, ())) == 1
    }


def _renamed(
    report: Report, new_names: dict[str, str], of_head: dict[str, WorkloadRecord]
) -> Report:
    cases = []
    for case in report.cases:
        name = new_names.get(case.workload, case.workload)
        cases.append(replace(case, workload=name, id=name + case.id.removeprefix(case.workload)))
    workloads = {name: one for name, one in report.workloads.items() if name not in new_names}
    for old_name in new_names.keys() & report.workloads.keys():
        record, name = report.workloads[old_name], new_names[old_name]
        if record.part and (part := of_head[name].part):  # its model may have been renamed too
            record = replace(record, part=replace(record.part, model=part.model))
        workloads[name] = record
    return replace(report, cases=cases, workloads=workloads)


def _only_totals(report: Report) -> Report:
    """A better plan gives some other rank more work, so judging each call against itself would
    call nearly every plan slower.
    """
    report = with_totals(report, fewest_calls=1)
    if not (totals := {case.id for case in report.cases if isinstance(case, Total)}):
        raise UserError("two plans are judged by their slowest ranks, so every call must be timed")
    return narrowed(report, totals)
