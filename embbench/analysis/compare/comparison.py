"""Judges two sets of reports, and gives the exit code. A gate passes only what it has judged.

Pairs can be measured until they rule a slowdown out, so there a pass needs that of every case. It
need not rule out the tolerance itself, or noise would fail identical code. Separate runs cannot
rule out a small slowdown at all, so they exit with 0 unless they show or suggest one, and say
what they could hide.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from embbench import exits
from embbench.analysis.caveats import folded, named, unequal_work
from embbench.analysis.compare.case_comparison import (
    CaseComparison,
    Operator,
    judge_cases,
    operators_of,
)
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sides import (
    Difference,
    Match,
    Side,
    aligned,
    check_commits_run,
    check_comparable,
    matches,
    method_notes,
    pairings,
)
from embbench.analysis.models import Total, labels
from embbench.analysis.times import check_available
from embbench.errors import UserError
from embbench.formats import COMPARISON_FORMAT
from embbench.lists import distinct, grouped
from embbench.notes import ComparisonNote, Note, sentences
from embbench.system.privacy import shell_line
from embbench.units import change, times

_FAILING = ("slower", "failed", "missing")
_VERBS = {"failed": "failed", "missing": "lacks", "fixed": "fixed"}


@dataclass(frozen=True)
class Gate:
    exit_code: int
    reason: str
    # The largest ratio that the intervals leave open, among cases that were not shown slower.
    largest_possible_ratio: float | None = None


@dataclass(frozen=True)
class Unjudged:
    """A case that neither side could run."""

    id: str
    reason: str | None


@dataclass(frozen=True)
class GeometricMean:
    cases: int
    ratio: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Comparison:
    format: str = field(default=COMPARISON_FORMAT, kw_only=True)
    base: str
    head: str
    paired: bool
    cases: list[CaseComparison]
    differences: list[Difference]
    warnings: list[str]
    complete: bool
    gate: Gate
    unjudged: list[Unjudged]
    geometric_mean: GeometricMean | None
    base_commit: str | None
    head_commit: str | None
    caveats: list[Note]  # of the whole; each case has some as well
    # Where all of a suite was profiled: its operators added up, by backend and phase.
    operator_totals: dict[str, list[Operator]]

    @property
    def is_of_a_model(self) -> bool:
        return any(case.label or case.calls for case in self.cases)

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0."""
        return self.gate.exit_code == exits.OK


def compare(base: Side, head: Side, judging: JudgeOptions) -> Comparison:
    base, head = aligned(base, head, judging.cases)
    between_sides = check_comparable(base, head, allow_different=judging.allow_different)
    check_available([*base.cases, *head.cases], judging.metric)
    check_commits_run(base, head)
    matched = matches(base, head)
    judged = [match for match in matched if match.base or match.head]
    if not any(match.base and (match.head or match.declined) for match in judged):
        raise UserError(
            f"{base.label} and {head.label} have no case in common; "
            "if a workload was renamed, --name gives it its old name"
        )
    judging.tolerances.check_all_match([match.id for match in judged])

    reports = [*base.reports, *head.reports]
    complete = all(report.complete for report in reports)
    pairing = next(iter(pairings(base, head)), None)
    label_of = labels(reports)
    cases = [
        replace(case, label=label_of.get(case.id)) for case in judge_cases(judged, judging, pairing)
    ]
    caveats = [*_side_notes(base, head), *_side_notes(head, base), *method_notes(reports)]
    caveats += unequal_work([match.base[:1] + match.head[:1] for match in judged], "head/base")
    caveats = distinct(caveats)
    unjudged = {
        case.id: Unjudged(case.id, case.reason)
        for match in matched
        if not (match.base or match.head)
        for case in match.declined
    }
    confirm = shell_line(["embbench", "compare", base.label, head.label, "--confirm"])
    return Comparison(
        base.label,
        head.label,
        bool(pairing),
        cases,
        between_sides,
        warnings_of(caveats, cases),
        complete,
        decide(
            cases, confirm=None if pairing else confirm, is_complete=complete, strict=judging.strict
        ),
        list(unjudged.values()),
        geometric_mean_of(cases),
        base.commit,
        head.commit,
        caveats,
        _operator_totals(judged) if pairing else {},
    )


def warnings_of(caveats: Sequence[Note], cases: Sequence[CaseComparison]) -> list[str]:
    return sentences(caveats) + folded((case.id, note) for case in cases for note in case.caveats)


def _operator_totals(matched: Sequence[Match]) -> dict[str, list[Operator]]:
    timed = (match.cases for match in matched if sum(case.is_timed for case in match.cases) == 2)
    calls = (pair for pair in timed if not isinstance(pair[0], Total))
    totals = {}
    for name, suite in grouped(calls, lambda pair: f"{pair[0].backend}/{pair[0].phase}").items():
        head, base = zip(*suite, strict=True)
        if suite[1:] and (operators := operators_of(base, head)):
            totals[name] = operators
    return totals


def _side_notes(side: Side, other: Side) -> Iterator[Note]:
    for old, new in side.renamed.items():
        yield ComparisonNote.RENAMED.note(old=old, new=new)
    of_both = [note for report in other.reports for note in report.caveats]
    for report in side.reports:
        for note in report.caveats:
            yield note if note in of_both else replace(note, text=f"{side.label}: {note.text}")
        yield from report.input_notes()
    if not all(report.complete for report in side.reports):
        yield ComparisonNote.INCOMPLETE.note(side=side.label)
    if len(commits := side.commits - {None}) > 1:
        yield ComparisonNote.SEVERAL_COMMITS.note(side=side.label, commits=len(commits))


def geometric_mean_of(cases: Sequence[CaseComparison]) -> GeometricMean | None:
    """Its ends are the means of the cases' ends, which allows for any correlation.

    It is of call times, where both times were judged. A model's total would count its calls twice.
    """
    measured = [case for case in cases if not case.calls] or cases
    judged = [(case.metrics or [case])[0] for case in measured if case.ratio]
    if len(judged) < 2:
        return None
    ratios, *ends = zip(*((case.ratio, case.low, case.high) for case in judged), strict=True)
    low, high = (geometric_mean(end) if all(end) else None for end in ends)
    return GeometricMean(len(judged), geometric_mean(ratios), low, high)


def decide(
    cases: Sequence[CaseComparison], *, confirm: str | None, is_complete: bool, strict: bool
) -> Gate:
    """Separate runs come with `confirm`, the command that measures them in pairs."""
    largest = _largest_open_ratio(cases)
    totals = [case for case in cases if case.calls]
    hidden = _largest_open_ratio(totals or cases) or 1
    unseen = f" {could_hide(hidden, of_totals=bool(totals))}." if hidden > 1 else ""
    if faults := "; ".join(_findings(cases, _FAILING)):
        return Gate(exits.FAILED, f"Fails: {faults}.", largest)
    if confirm and (suspects := [case for case in cases if case.suspect]):
        worst = max(suspects, key=lambda case: (bool(case.calls), case.corrected_ratio))
        others = f", and {len(suspects) - 1:,} more look slower too" if suspects[1:] else ""
        reason = (
            f"Undecided: {worst.id} looks {change(worst.corrected_ratio or 1)} at the same machine "
            f"speed{others}, which separate runs cannot prove. To settle it: {confirm}"
        )
        return Gate(exits.INCONCLUSIVE, reason, largest)
    if doubt := _doubt(cases, not confirm, is_complete, strict):
        return Gate(exits.INCONCLUSIVE, f"Undecided: {doubt}.{unseen}", largest)
    is_ruled_out = all(case.rules_out_twice_the_tolerance for case in cases if case.ratio)
    opening = "Passes: no case was shown slower" if is_ruled_out else "No case was shown slower"
    said = "; ".join([opening, *_findings(cases, ("faster", "fixed"))])
    return Gate(exits.OK, f"{said}.{unseen}", largest)


def _largest_open_ratio(cases: Sequence[CaseComparison]) -> float | None:
    highs = (high for case in cases if case.verdict != "slower" for high in case.upper_ends)
    return max(filter(None, highs), default=None)


def could_hide(ratio: float, *, of_totals: bool) -> str:
    """Of a model, its totals say it: some small call among many is always noisy."""
    what = "a slowdown of the slowest rank" if of_totals else "a slowdown"
    return f"These runs could hide {what} of up to {slowdown(ratio)}"


def slowdown(ratio: float) -> str:
    return times(ratio) if ratio >= 2 else f"{ratio - 1:.1%}"


def _findings(cases: Sequence[CaseComparison], verdicts: Sequence[str]) -> Iterator[str]:
    for verdict in verdicts:
        alike = [case for case in cases if case.verdict == verdict]
        if alike and verdict in _VERBS:
            yield f"head {_VERBS[verdict]} {named(case.id for case in alike)}"
        elif alike:
            # A model's total speaks for the others, or else the case that changed most.
            most = max(alike, key=lambda case: (bool(case.calls), abs(math.log(case.ratio or 1))))
            others = f" (one of {len(alike):,} {verdict} cases)" if alike[1:] else ""
            yield f"{most.id} is {change(most.ratio or 1)}{others}"


def _doubt(
    cases: Sequence[CaseComparison], must_rule_out: bool, is_complete: bool, strict: bool
) -> str | None:
    if not is_complete:
        return "a report is incomplete"
    inconclusive = [case for case in cases if case.verdict == "inconclusive"]
    if lacking := [case.id for case in inconclusive if not all(case.upper_ends)]:
        return f"there is no interval for {named(lacking)}"
    if strict and inconclusive:
        ids = named(case.id for case in inconclusive)
        return f"{ids} could be slower by more than the tolerance, which --strict does not allow"
    still_open = [case.id for case in inconclusive if not case.rules_out_twice_the_tolerance]
    if must_rule_out and still_open:
        return f"{named(still_open)} could be slower by more than twice the tolerance"
    return None
