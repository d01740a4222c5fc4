"""From a comparison's verdicts to its exit code. A gate passes only what it has judged.

Pairs can be measured until they rule a slowdown out, so there a pass needs that of every case. It
need not rule out the tolerance itself, or noise would fail identical code. Separate runs cannot
rule out a small slowdown at all, so they pass unless they show one, and say what they cannot see.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from embbench import exits
from embbench.analysis.compare.case_comparison import CaseComparison
from embbench.analysis.folding import named

_FAILING = ("slower", "failed", "missing")


@dataclass(frozen=True)
class Gate:
    exit_code: int
    reason: str
    # The largest ratio that the intervals leave open, among cases that were not shown slower.
    largest_possible_ratio: float | None = None


def decide(
    cases: Sequence[CaseComparison], *, must_rule_out: bool, is_complete: bool, strict: bool
) -> Gate:
    highs = [high for case in cases if case.verdict != "slower" for high in case.upper_ends if high]
    largest = max(highs, default=None)
    unseen = ""
    if largest and largest > 1:
        unseen = f" A slowdown of up to {largest - 1:.1%} could have gone unseen."
    if any(case.verdict in _FAILING for case in cases):
        return Gate(exits.FAILED, "Fails: a case is slower, failed or missing.", largest)
    if doubt := _doubt(cases, must_rule_out, is_complete, strict):
        return Gate(exits.INCONCLUSIVE, f"Undecided: {doubt}.{unseen}", largest)
    return Gate(exits.OK, f"Passes: no case was shown slower.{unseen}", largest)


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
        return f"--strict asks to rule out a slowdown of the tolerance, which is open for {ids}"
    still_open = [case.id for case in inconclusive if not case.rules_out_twice_the_tolerance]
    if must_rule_out and still_open:
        return f"a slowdown of twice the tolerance is not ruled out for {named(still_open)}"
    return None
