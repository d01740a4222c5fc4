"""When `ab` judges its cases, and which of them it goes on measuring."""

from collections.abc import Iterable
from dataclasses import dataclass

from embbench.analysis.compare.case_comparison import ENOUGH_PAIRS, CaseComparison, CaseJudge
from embbench.analysis.compare.comparable import compares_plans, with_slowest_ranks
from embbench.analysis.compare.options import JudgeOptions
from embbench.report.records import Case, Report

_FEWEST_SERVERS = 5  # fewer show too little of the noise to stop on
_TASKS_WORTH_A_RESTART = 3
_LARGE_SUITE_CASES = 20  # from here, five more pairs of every case take about a minute


@dataclass(frozen=True)
class PairDesign:
    """When `ab` restarts the servers that fork its workers, and when it judges a case.

    Two servers differ in memory layout, which gives all the pairs forked from them the same small
    bias. So they are restarted, and the interval counts servers and not pairs. Sides that share a
    server have no such bias, and each of their pairs counts.
    """

    pairs_per_server: int
    # The numbers of pairs after which a case is judged. They are fixed beforehand, since judging
    # until a verdict appears raises false alarms.
    analyses: list[int]


def design_pairs(most_pairs: int, tasks: int, shares_a_server: bool) -> PairDesign:
    """With few tasks, a pair is cheap and a restart is most of the time.

    So twice the pairs are measured before the first verdict, and each server gives two of them.
    """
    has_few_tasks = tasks < _TASKS_WORTH_A_RESTART and most_pairs >= 2 * _FEWEST_SERVERS - 2
    pairs_per_server = 2 if has_few_tasks and not shares_a_server else 1
    analyses, pairs = [], _FEWEST_SERVERS * (2 if has_few_tasks else 1)
    while pairs < most_pairs:
        analyses.append(pairs)
        pairs *= 2
    return PairDesign(pairs_per_server, [*analyses, most_pairs])


def undecided_cases(base: Report, head: Report, pairs: int, judging: JudgeOptions) -> set[str]:
    """The ids of head's cases that need more pairs. It is as strict as the final comparison."""
    if not compares_plans([base, head]):
        return _undecided(zip(base.cases, head.cases, strict=True), head, pairs, judging)
    before = {case.id: case for case in with_slowest_ranks(base).cases}
    slowest = [(before[case.id], case) for case in with_slowest_ranks(head).cases]
    # Any rank may be the slowest in the next pair, so all are measured until all stop.
    return {case.id for case in head.cases} if _undecided(slowest, head, pairs, judging) else set()


def _undecided(
    matches: Iterable[tuple[Case, Case]], head: Report, pairs: int, judging: JudgeOptions
) -> set[str]:
    assert head.pairing
    judged = [(before, after) for before, after in matches if after.status != "unsupported"]
    has_both_times = head.environment.hardware.gpu and judging.metric == "both"
    intervals = len(judged) * (2 if has_both_times else 1)
    judge = CaseJudge(judging, intervals, head.pairing.looks, head.pairing.pairs_per_server)
    # More pairs would not change a case that has failed, or that one side lacks.
    compared = [
        judge.compare([before], [after])
        for before, after in judged
        if before.status == after.status == "ok"
    ]
    is_gate_settled = any(case.verdict == "slower" for case in compared)
    if is_gate_settled and pairs >= ENOUGH_PAIRS:
        return set()

    def may_be_let_go(case: CaseComparison) -> bool:
        """In a large suite some case is always unlucky, and would take long to get any tighter."""
        leans_slower = any(
            (by_metric.ratio or 1) > 1 + (by_metric.tolerance or 0) / 2
            for by_metric in case.metrics or [case]
        )
        passes = case.rules_out_twice_the_tolerance and not judging.strict
        is_large_suite = len(judged) >= _LARGE_SUITE_CASES
        return is_large_suite and (is_gate_settled or passes) and not leans_slower

    return {
        case.id
        for case in compared
        if case.verdict == "inconclusive" and case.ratio and not may_be_let_go(case)
    }
