"""How the error rate is split, and when `ab` has measured enough pairs."""

from dataclasses import dataclass

ERROR_RATE = 0.05  # for all the intervals of one comparison together
ENOUGH_PROCESSES = 5
ENOUGH_PAIRS = 10
_FEWEST_SERVERS = 5  # fewer show too little of the noise to stop on
_JOBS_WORTH_A_RESTART = 3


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


def design_pairs(most_pairs: int, jobs: int, shares_a_server: bool) -> PairDesign:
    """With few jobs, a pair is cheap and a restart is most of the time.

    So twice the pairs are measured before the first verdict, and each server gives two of them.
    """
    has_few_jobs = jobs < _JOBS_WORTH_A_RESTART and most_pairs >= 2 * _FEWEST_SERVERS - 2
    pairs_per_server = 2 if has_few_jobs and not shares_a_server else 1
    analyses, pairs = [], _FEWEST_SERVERS * (2 if has_few_jobs else 1)
    while pairs < most_pairs:
        analyses.append(pairs)
        pairs *= 2
    return PairDesign(pairs_per_server, [*analyses, most_pairs])


def error_rate_of_each(intervals: int, analyses: int = 1) -> float:
    """Bonferroni's split, over the intervals and the times that each is judged."""
    return ERROR_RATE / max(1, intervals) / analyses
