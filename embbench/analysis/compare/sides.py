"""The two sides of a comparison: what differs between them, whether they may be compared, and which
case of base is set against which case of head.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from embbench.analysis.models import Total, calls_in, with_totals
from embbench.analysis.summary import without_copies
from embbench.errors import UserError
from embbench.lists import distinct, grouped, listed, listed_up_to
from embbench.notes import ComparisonNote, Note
from embbench.patterns import chosen_ids
from embbench.report.records import Case, Pairing, Report, WorkloadRecord
from embbench.workload.spec import KERNEL_FIELDS, Workload

# These settings are among the facts of the machine, or only gather more samples.
_UNLISTED_SETTINGS = (
    *("device", "threads", "cache"),
    *("processes", "time_s", "timeout_s", "min_samples", "stops_when_steady"),
)


@dataclass(frozen=True)
class Side:
    label: str
    reports: Sequence[Report]
    renamed: Mapping[str, str] = field(default_factory=dict)  # workloads, to the other side's names

    @property
    def cases(self) -> list[Case]:
        return [case for report in self.reports for case in report.cases]

    @property
    def workloads(self) -> dict[str, WorkloadRecord]:
        return {name: one for report in self.reports for name, one in report.workloads.items()}

    @property
    def commits(self) -> set[str | None]:
        return {report.commit for report in self.reports}

    @property
    def commit(self) -> str | None:
        """None unless all its reports are of one commit."""
        first, *others = self.commits
        return None if others else first

    @property
    def is_one_clean_commit(self) -> bool:
        return self.commit is not None and not any(report.is_dirty for report in self.reports)


def pairings(base: Side, head: Side) -> list[Pairing]:
    """Both sides' pairings if they are the sides of one `ab`, and else none."""
    if len(base.reports) > 1 or len(head.reports) > 1:
        return []
    first, other = base.reports[0].pairing, head.reports[0].pairing
    if first and other and first.session == other.session and first.side != other.side:
        return [first, other]
    return []


@dataclass(frozen=True)
class Difference:
    what: str
    base: str
    head: str
    blocks: bool  # the times would not be comparable
    expected: bool = False  # the sides were chosen to differ in it

    def __str__(self) -> str:
        return f"{self.what}: {self.base} -> {self.head}"


def machine(report: Report) -> dict[str, str]:
    """All that must be equal for two times to be comparable.

    A host's memory size does not have to be.
    """
    environment, hardware = report.environment, report.environment.hardware
    gpu = hardware.gpu
    return {
        "device": f"{gpu.name}, {gpu.multiprocessors} SMs" if gpu else "cpu",
        "processor": f"{hardware.cpu} ({hardware.architecture}, {hardware.cores:g} cores)",
        "threads": str(environment.threads),
        "cache mode": environment.cache,
        "launch": f"{report.sharding.world_size} real ranks" if report.sharding else "one process",
        "method": str(report.method),
    }


def work(record: WorkloadRecord) -> dict[str, str]:
    """All that must be equal for two cases to be the same work."""
    kernel = {name: str(record.spec.get(name, getattr(Workload, name))) for name in KERNEL_FIELDS}
    return {"inputs": record.inputs_sha256[:16]} | kernel


def software(report: Report) -> dict[str, str]:
    facts = {}
    if git := report.git:
        facts["commit"] = f"{git.commit[:8]}+dirty" if git.dirty else git.commit[:8]
    if report.sharding:
        facts["plan"] = report.sharding.plan
    facts |= report.environment.versions | report.environment.switches
    if report.gpu and report.gpu.driver:
        facts["driver"] = report.gpu.driver
    return facts


def differences(base: Report, head: Report, expected: Collection[str] = ()) -> Iterator[Difference]:
    """Where other inputs are `expected`, so is other work."""
    yield from differing(machine(base), machine(head), blocks=True)
    # Under two plans, calls of the same name have nothing to do with each other.
    for name in () if "plan" in expected else sorted(base.workloads.keys() & head.workloads.keys()):
        before, after = work(base.workloads[name]), work(head.workloads[name])
        for each in differing(before, after, expected, blocks="inputs" not in expected):
            yield replace(each, what=f"{name} {each.what}")
    yield from differing(software(base), software(head), expected)
    for each in differing(vars(base.settings), vars(head.settings)):
        if each.what not in _UNLISTED_SETTINGS:
            yield each


def differing(
    base: dict[str, Any], head: dict[str, Any], expected: Collection[str] = (), blocks: bool = False
) -> Iterator[Difference]:
    for name in base | head:
        before, after = (str(side.get(name, "none")) for side in (base, head))
        if base.get(name) != head.get(name):
            yield Difference(name, before, after, blocks, name in expected)


def method_notes(reports: Iterable[Report]) -> list[Note]:
    methods = sorted({report.method for report in reports})
    if len(methods) < 2:
        return []
    return [ComparisonNote.SEVERAL_METHODS.note(methods=listed(methods))]


class CommitsNotRunError(UserError):
    pass


def check_commits_run(base: Side, head: Side) -> None:
    """Without code from them, two commits would always come out the same."""
    commits = [pairing for pairing in pairings(base, head) if pairing.kind == "git"]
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
            who = f"{base.label} and {head.label}"
            if first is other:
                who = f"the reports in {first.label}"
            raise UserError(
                f"{who} are not comparable ({listed_up_to(blocking)}). "
                "--allow-different judges them anyway"
            )
    return unlike


def _differences_between(first: Side, other: Side) -> list[Difference]:
    """A report of `other` is held against the first report of `first`, and against the first one
    that ran each of its workloads.
    """
    paired = pairings(first, other)
    expected = {pairing.assigns for pairing in paired}
    if any(pairing.kind == "set" for pairing in paired):
        expected.add("inputs")
    if first.is_one_clean_commit and other.is_one_clean_commit:
        expected.add("commit")
    first_with = {name: report for report in reversed(first.reports) for name in report.workloads}
    unlike: list[Difference] = []
    for report in other.reports:
        counterparts = [first_with[name] for name in report.workloads if name in first_with]
        for known in {id(known): known for known in (first.reports[0], *counterparts)}.values():
            unlike += differences(known, report, expected)
    return distinct(unlike)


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
    renames = {}
    for key, olds in gone.items():
        for old in olds:
            alike = new.get(key, [])
            if len(olds) > 1 or len(alike) > 1:  # a table's column shards differ only in their rank
                owner = before[old].in_model.owner
                alike = [name for name in alike if after[name].in_model.owner == owner]
            if len(alike) == 1:
                renames[old] = alike[0]
    uses = Counter(renames.values())
    return {old: name for old, name in renames.items() if uses[name] == 1}


def _renamed(
    report: Report, new_names: dict[str, str], of_head: dict[str, WorkloadRecord]
) -> Report:
    cases = []
    for case in report.cases:
        name = new_names.get(case.workload, case.workload)
        cases.append(replace(case, workload=name, id=name + case.id.removeprefix(case.workload)))
    workloads = {}
    for old_name, record in report.workloads.items():
        name = new_names.get(old_name, old_name)
        if name != old_name and record.part and (part := of_head[name].part):
            # Its model may have been renamed too.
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
