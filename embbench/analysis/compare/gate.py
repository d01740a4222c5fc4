"""From a comparison's verdicts to its exit code. A gate passes only what it has judged.

Pairs can be measured until they rule a slowdown out, so there a pass needs that of every case. It
need not rule out the tolerance itself, or noise would fail identical code. Separate runs cannot
rule out a small slowdown at all, so they exit with 0 unless they show or suggest one, and say
what they could hide.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embbench import exits
from embbench.analysis.caveats import named
from embbench.analysis.compare.case_comparison import CaseComparison
from embbench.units import change, times

_FAILING = ("slower", "failed", "missing")


@dataclass(frozen=True)
class Gate:
    exit_code: int
    reason: str
    # The largest ratio that the intervals leave open, among cases that were not shown slower.
    largest_possible_ratio: float | None = None


def decide(
    cases: Sequence[CaseComparison], *, confirm: str | None, is_complete: bool, strict: bool
) -> Gate:
    """Separate runs come with `confirm`, the command that measures them in pairs."""
    highs = [high for case in cases if case.verdict != "slower" for high in case.upper_ends if high]
    largest = max(highs, default=None)
    unseen = ""
    if largest and largest > 1:
        slowdown = times(largest) if largest >= 2 else f"{largest - 1:.1%}"
        unseen = f" These runs could hide a slowdown of up to {slowdown}."
    if any(case.verdict in _FAILING for case in cases):
        return Gate(exits.FAILED, f"Fails: {'; '.join(_faults(cases))}.", largest)
    if confirm and (suspects := [case for case in cases if case.suspect]):
        worst = max(suspects, key=lambda case: case.corrected_ratio or 1)
        others = f", and {len(suspects) - 1:,} more look slower too" if suspects[1:] else ""
        reason = (
            f"Undecided: {worst.id} looks {change(worst.corrected_ratio or 1)} at the same machine "
            f"speed{others}, which separate runs cannot prove. To settle it: {confirm}"
        )
        return Gate(exits.INCONCLUSIVE, reason, largest)
    if doubt := _doubt(cases, not confirm, is_complete, strict):
        return Gate(exits.INCONCLUSIVE, f"Undecided: {doubt}.{unseen}", largest)
    findings = ["no case was shown slower"]
    if faster := [case for case in cases if case.verdict == "faster"]:
        findings.append(_changes(faster, "faster"))
    if fixed := [case.id for case in cases if case.verdict == "fixed"]:
        findings.append(f"head fixed {named(fixed)}")
    is_ruled_out = all(case.rules_out_twice_the_tolerance for case in cases if case.ratio)
    said = "; ".join(findings)
    said = f"Passes: {said}" if is_ruled_out else said[0].upper() + said[1:]
    return Gate(exits.OK, f"{said}.{unseen}", largest)


def _faults(cases: Sequence[CaseComparison]) -> Iterator[str]:
    if slower := [case for case in cases if case.verdict == "slower"]:
        yield _changes(slower, "slower")
    if failed := [case.id for case in cases if case.verdict == "failed"]:
        yield f"head failed {named(failed)}"
    if missing := [case.id for case in cases if case.verdict == "missing"]:
        yield f"head lacks {named(missing)}"


def _changes(cases: Sequence[CaseComparison], direction: str) -> str:
    """The case that changed most speaks for the others."""
    most = max(cases, key=lambda case: abs(math.log(case.ratio or 1)))
    size = change(most.ratio or 1)
    if len(cases) == 1:
        return f"{most.id} is {size}"
    return f"{len(cases):,} cases are {direction}, most of all {most.id} ({size})"


def _doubt(
    cases: Sequence[CaseComparison], must_rule_out: bool, is_complete: bool, strict: bool
) -> str | None:
    if not is_complete:
        return "a report is incomplete"
    inconclusive = [case for case in cases if case.verdict == "inconclusive"]
    if lacking := [case.id for case in inconclusive if not all(case.upper_ends)]:
        return f"there is no interval for {named(lacking)}"
    if strict and inconclusive:
        ids = named([case.id for case in inconclusive])
        return f"{ids} could be slower by more than the tolerance, which --strict does not allow"
    still_open = [case.id for case in inconclusive if not case.rules_out_twice_the_tolerance]
    if must_rule_out and still_open:
        return f"{named(still_open)} could be slower by more than twice the tolerance"
    return None
