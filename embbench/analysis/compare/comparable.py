"""The two sides of a comparison: what differs between them, and whether they may be compared."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from embbench.errors import UserError
from embbench.lists import distinct, listed, listed_up_to
from embbench.notes import ComparisonNote, Note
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
        return {report.git.commit if report.git else None for report in self.reports}

    @property
    def commit(self) -> str | None:
        """None unless all its reports are of one commit."""
        first, *others = self.commits
        return None if others else first

    @property
    def is_one_clean_commit(self) -> bool:
        is_dirty = any(report.git and report.git.dirty for report in self.reports)
        return self.commit is not None and not is_dirty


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
