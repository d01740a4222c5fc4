"""The two sides of a comparison, and whether they may be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from embbench.analysis.compare.differences import Difference, differences
from embbench.analysis.compare.options import Tolerances
from embbench.analysis.compare.sizes import SizeComparison, feature_changes
from embbench.errors import UserError
from embbench.report.records import Case, Pairing, Report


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
        if _sets_a_field(first, other):
            unlike = [replace(each, blocks=each.blocks and not each.is_of_work) for each in unlike]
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
    for report in other.reports:
        counterparts = [first_with[name] for name in report.workloads if name in first_with]
        for known in {id(known): known for known in (first.reports[0], *counterparts)}.values():
            unlike += differences(known, report)
    return list(dict.fromkeys(unlike))


def shared_pairing(base: Side, head: Side) -> Pairing | None:
    """Their pairing, if the two are the sides of one `ab`."""
    first, other = base.pairing, head.pairing
    if len(base.reports) > 1 or len(head.reports) > 1 or not first or not other:
        return None
    return first if first.session == other.session and first.side != other.side else None
