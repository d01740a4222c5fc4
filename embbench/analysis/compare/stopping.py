"""When `ab` judges its cases, and which of them it goes on measuring."""

from dataclasses import dataclass

from embbench.analysis.compare.case_comparison import ENOUGH_PAIRS, CaseComparison, judge_cases
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sides import Side, aligned, matches
from embbench.report.records import Report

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
    """The ids of head's cases that need more pairs, judged as the final comparison will be."""
    sides = aligned(Side("base", [base]), Side("head", [head]), judging.cases)
    judged = [match for match in matches(*sides) if match.head]
    compared = judge_cases(judged, judging, head.pairing)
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
        is_large_suite = sum(not case.calls for case in compared) >= _LARGE_SUITE_CASES
        may_stop = is_large_suite and not case.calls  # a model's total is the answer
        return may_stop and (is_gate_settled or passes) and not leans_slower

    # Any rank may be the slowest in the next pair, so a model's calls go on until its total stops.
    return {
        case_id
        for case in compared
        if case.verdict == "inconclusive" and case.ratio and not may_be_let_go(case)
        for case_id in case.calls or [case.id]
    }
