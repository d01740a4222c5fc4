"""`compare --confirm`: which cases to measure again, and what the pairs then settle."""

from collections.abc import Collection
from dataclasses import replace

from embbench.analysis.compare.case_comparison import CaseComparison
from embbench.analysis.compare.comparison import Comparison, decide, geometric_mean_of, warnings_of
from embbench.analysis.compare.sides import Side, differences
from embbench.lists import distinct
from embbench.notes import ComparisonNote, Note
from embbench.report.records import Report


def suspects(stored: Comparison) -> list[str]:
    """Those that the stored reports call slower or cannot clear, and the calls of such a total."""
    doubted = {
        case_id
        for case in stored.cases
        if case.ratio and case.verdict in ("slower", "inconclusive")
        for case_id in (case.id, *case.calls)
    }
    return sorted(doubted)


def why_not_confirmable(base: Side, head: Side) -> str | None:
    for side in (base, head):
        if any(report.sharding for report in side.reports):
            return f"{side.label} comes from `dist`, which cannot be measured in pairs"
        if not side.is_one_clean_commit:
            return f"{side.label} has uncommitted changes, several commits or none"
    return None


def unconfirmed(stored: Comparison, why: str) -> Comparison:
    return _revised(stored, stored.cases, [ComparisonNote.NOT_CONFIRMED.note(reason=why)])


def _revised(stored: Comparison, cases: list[CaseComparison], notes: list[Note]) -> Comparison:
    caveats = distinct(stored.caveats + notes)
    return replace(
        stored,
        cases=cases,
        caveats=caveats,
        warnings=warnings_of(caveats, cases),
        geometric_mean=geometric_mean_of(cases),
    )


def gated_as_pairs(comparison: Comparison, *, strict: bool) -> Comparison:
    """--confirm promises what `ab` does, also where it could measure nothing."""
    gate = decide(comparison.cases, confirm=None, is_complete=comparison.complete, strict=strict)
    return replace(comparison, gate=gate)


def at_the_same_commit(stored: Comparison, built_in: Collection[str]) -> Comparison:
    """There is nothing to measure.

    With nothing else to blame either, the slowdown of a `built_in` case is the machine's. A
    plug-in's code may be untracked or installed, and then no report records it.
    """
    others = _other_differences(stored)
    why = "both reports are of one commit, so its code is not what differs"
    if others:
        return unconfirmed(stored, f"{why} ({others})")
    note = "both reports have the same commit and libraries, so no change of code explains it"
    plug_in_note = "the cause is the machine, or code of this backend that is not committed here"
    cases = []
    for case in stored.cases:
        if case.verdict == "slower" and case.id in built_in:
            case = replace(case, verdict="inconclusive", note=note)
        elif case.verdict == "slower":
            case = replace(case, note=plug_in_note)
        cases.append(case)
    return unconfirmed(replace(stored, cases=cases), why)


def unlike_the_report(stored: Report, paired: Report) -> str:
    """The conditions in which the pairs differ, where a slowdown may not show."""
    before, now = stored.environment.versions, paired.environment.versions
    # A report names only the libraries that its backends loaded.
    harmless = {"commit", "method", "embbench", "warmup_calls", *(before.keys() ^ now.keys())}
    return "; ".join(
        str(difference)
        for difference in differences(stored, paired)
        if difference.what not in harmless
    )


def without_the_commits_code(stored: Comparison) -> Comparison | None:
    """A slowdown stands if something else differs. Otherwise nothing here can be judged."""
    others = _other_differences(stored)
    if not others or all(case.verdict != "slower" for case in stored.cases):
        return None
    why = "the kernels import nothing from either commit, so the commits' code is not what differs"
    return unconfirmed(stored, f"{why} ({others})")


def confirmed(stored: Comparison, paired: Comparison, unlike: str) -> Comparison:
    again = {case.id: case for case in paired.cases}
    others = _other_differences(stored)
    cases = [
        _settled(case, again[case.id], others, unlike) if case.id in again else case
        for case in stored.cases
    ]
    notes = [ComparisonNote.OTHER_CONDITIONS.note(differences=unlike)] if unlike else []
    return _revised(stored, cases, [*paired.caveats, *notes])


def _settled(
    stored: CaseComparison, paired: CaseComparison, others: str, unlike: str
) -> CaseComparison:
    is_cleared = paired.verdict != "slower" and paired.rules_out_twice_the_tolerance
    if paired.verdict in ("fixed", "new"):  # base ran for its report, so this clears nothing
        return replace(stored, note=f"the pairs could not be measured: {paired.note}")
    if not is_cleared or (stored.verdict != "slower" and not (unlike or others)):
        return replace(paired, confirmed=True)
    if unlike:
        note = f"measured again it is {paired.ratio:.2f}x, but in other conditions, so this stands"
        return replace(stored, note=note)
    note = (
        f"the reports differ by {stored.ratio:.2f}x, but the two commits measured side by side "
        f"differ by {paired.ratio:.2f}x, so the commits' code is not what differs"
    )
    # Those other differences may be the cause, and both sides of the pairs were alike in them.
    if others:
        return replace(stored, note=f"{note} ({others})")
    return replace(paired, note=note, confirmed=True)


def _other_differences(stored: Comparison) -> str:
    return "; ".join(str(each) for each in stored.differences if each.what != "commit")
