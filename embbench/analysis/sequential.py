"""How the error rate is split, and when `ab` has measured enough pairs."""

ERROR_RATE = 0.05  # for all the intervals of one comparison together
ENOUGH_PROCESSES = 5
ENOUGH_PAIRS = 10  # fewer show too little of the noise to stop on


def interim_analyses(most_pairs: int) -> list[int]:
    """The numbers of pairs after which a case is judged.

    They are fixed beforehand, since judging until a verdict appears raises false alarms.
    """
    early = [pairs for pairs in (most_pairs // 4, most_pairs // 2) if pairs >= ENOUGH_PAIRS]
    return [*early, most_pairs]


def error_rate_of_each(intervals: int, analyses: int = 1) -> float:
    """Bonferroni's split, over the intervals and the times that each is judged."""
    return ERROR_RATE / max(1, intervals) / analyses
