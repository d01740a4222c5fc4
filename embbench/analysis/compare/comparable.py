"""The two sides of a comparison: whether they may be compared, and which cases are matched."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from embbench.analysis.compare.differences import Difference, differences, work
from embbench.analysis.compare.options import Tolerances
from embbench.analysis.compare.sizes import SizeComparison, feature_changes
from embbench.analysis.models import model_times
from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.patterns import CaseFilter
from embbench.report.records import Case, Pairing, Report, WorkloadRecord
from embbench.workload.sweeps import swept_model


@dataclass(frozen=True)
class Side:
    label: str
    reports: Sequence[Report]
    renamed: Mapping[str, str] = field(default_factory=dict)  # workloads, to the other side's names

    @property
    def cases(self) -> list[Case]:
        return [case for report in self.reports for case in report.cases]

    @property
    def commits(self) -> set[str | None]:
        return {git.commit if (git := report.environment.git) else None for report in self.reports}

    @property
    def commit(self) -> str | None:
        """None unless all its reports are of one commit."""
        first, *others = self.commits
        return None if others else first

    @property
    def pairing(self) -> Pairing | None:
        return self.reports[0].pairing

    def declined(self) -> dict[str, str | None]:
        return {case.id: case.reason for case in self.cases if case.status == "unsupported"}


class NotComparableError(UserError):
    def __init__(self, message: str, sizes: SizeComparison | None = None) -> None:
        super().__init__(message)
        self.sizes = sizes  # how the batch sizes changed, if the inputs are what differs


class CommitsNotRunError(UserError):
    pass


def check_commits_run(pairings: Sequence[Pairing | None]) -> None:
    """Without code of their own, two commits would always come out the same."""
    commits = [pairing for pairing in pairings if pairing and pairing.label.startswith("git:")]
    if commits and all(pairing.checkout_unused for pairing in commits):
        labels = " or ".join(pairing.label for pairing in commits)
        raise CommitsNotRunError(
            f"no code of {labels} would run, since the backends import nothing from there. Name "
            "your kernel with --backend module:name, or build your library with --build"
        )


def check_comparable(base: Side, head: Side, *, allow_different: bool) -> list[Difference]:
    """Returns the differences between the sides. Each must agree within itself too."""
    for first, other in ((base, base), (head, head), (base, head)):
        unlike = _differences_between(first, other)
        blocking = [str(difference) for difference in unlike if difference.blocks]
        if blocking and not allow_different:
            who = (
                f"the reports in {first.label}"
                if first is other
                else f"{first.label} and {other.label}"
            )
            raise NotComparableError(
                f"{who} are not comparable ({'; '.join(blocking)}). "
                "--allow-different judges them anyway",
                None if first is other else _sizes_where_inputs_differ(base, head),
            )
    return unlike


def _sizes_where_inputs_differ(base: Side, head: Side) -> SizeComparison | None:
    before, after = (
        {name: record for report in side.reports for name, record in report.workloads.items()}
        for side in (base, head)
    )
    names = [n for n in before if n in after and before[n].inputs_sha256 != after[n].inputs_sha256]
    if not names:
        return None
    params = [{name: side[name].params for name in names} for side in (before, after)]
    return SizeComparison(
        base.label, head.label, feature_changes(params[0], params[1], Tolerances())
    )


def _sets_a_field(base: Side, head: Side) -> bool:
    """Whether a side is set:FIELD=VALUE, so that the work differs on purpose."""
    labels = [side.pairing.label for side in (base, head) if side.pairing]
    return bool(shared_pairing(base, head)) and any(label.startswith("set:") for label in labels)


def _differences_between(first: Side, other: Side) -> list[Difference]:
    """How the machine and settings of each report of `other` differ from those of `first`.

    A report is held against the first report of `first`, and against the first one that ran each of
    its workloads.
    """
    first_with = {name: report for report in reversed(first.reports) for name in report.workloads}
    unlike: list[Difference] = []
    work_blocks = not _sets_a_field(first, other)
    for report in other.reports:
        counterparts = [first_with[name] for name in report.workloads if name in first_with]
        for known in {id(known): known for known in (first.reports[0], *counterparts)}.values():
            unlike += differences(known, report, work_blocks=work_blocks)
    return list(dict.fromkeys(unlike))


def shared_pairing(base: Side, head: Side) -> Pairing | None:
    """Their pairing, if the two are the sides of one `ab`."""
    first, other = base.pairing, head.pairing
    if len(base.reports) > 1 or len(head.reports) > 1 or not first or not other:
        return None
    return first if first.session == other.session and first.side != other.side else None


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


def compares_plans(reports: Sequence[Report]) -> bool:
    """Whether these are the sides of an `ab` of plans, and hold more than one rank."""
    labels = [report.pairing.label for report in reports if report.pairing]
    parts = [record.part for report in reports for record in report.workloads.values()]
    owners = {part.owner for part in parts if part}
    return any(label.startswith("set:plan=") for label in labels) and len(owners) > 1


def _slowest_rank_name(record: WorkloadRecord) -> str:
    assert record.part, "a plan makes every workload a part"
    return f"{swept_model(record.part, record.swept)}.slowest-rank"


def with_slowest_ranks(report: Report) -> Report:
    """The report with one case in place of each case's ranks, by which two plans are judged.

    A step waits for its slowest rank. A better plan gives some other rank more work, so judging
    each rank against itself would call nearly every plan slower.
    """
    by_case = defaultdict(list)
    for case in report.cases:
        record = report.workloads[case.workload]
        if all(note.kind != InputNote.IDLE_RANK.kind for note in record.caveats):
            by_case[_slowest_rank_name(record), case.backend, case.phase].append(case)
    return replace(report, cases=[_slowest(name, ranks) for (name, *_), ranks in by_case.items()])


def _slowest(name: str, ranks: list[Case]) -> Case:
    first = ranks[0]
    case = Case(f"{name}/{first.backend}/{first.phase}", name, first.backend, first.phase, "ok")
    for status in ("failed", "unsupported"):
        for rank in (rank for rank in ranks if rank.status == status):
            return replace(case, status=rank.status, reason=f"{rank.workload}: {rank.reason}")
    return replace(
        case,
        simulated=first.simulated,
        caveats=list(dict.fromkeys(note for rank in ranks for note in rank.caveats)),
        samples_us=_longest(rank.samples_us for rank in ranks),
        device_samples_us=_longest(rank.device_samples_us for rank in ranks),
    )


def _longest(by_rank: Iterable[list[list[float]]]) -> list[list[float]]:
    """For each pair of processes, one sample: the longest of the ranks' medians."""
    return [[max(map(median, ranks))] for ranks in zip(*by_rank, strict=False)]
