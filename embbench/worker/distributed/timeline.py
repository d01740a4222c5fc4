"""A call's stages on CPU ranks, as long as they would take if every rank had its cores.

A rank's own waits for a core can be taken off its lookup. But the other ranks sleep through those
waits inside the collectives, and no counter of theirs shows it. So the ranks share their readings,
and each lays the stages out again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Reading(NamedTuple):
    """One stage on one rank."""

    elapsed_us: float  # only a lookup's is already without its waits
    waited_us: float = 0.0  # for a core, by all threads, since the end of the stage before
    computed_us: float = 0.0


def stage_times_us(
    stages: Sequence[str], by_rank: Sequence[Sequence[Reading]], rank: int
) -> dict[str, float]:
    ends_us = [0.0] * len(by_rank)
    own_us: dict[str, float] = defaultdict(float)
    for stage, readings in zip(stages, zip(*by_rank, strict=True), strict=True):
        if stage == "lookup":
            times_us = [reading.elapsed_us for reading in readings]
        else:
            times_us = _without_waits(readings)
        if stage == "waiting":  # until the last rank arrives, and then for the barrier itself
            times_us = [max(ends_us) - end_us + min(times_us) for end_us in ends_us]
        ends_us = [end_us + time_us for end_us, time_us in zip(ends_us, times_us, strict=True)]
        own_us[stage] += times_us[rank]
    return dict(own_us)


def _without_waits(readings: Sequence[Reading]) -> list[float]:
    """Any rank's wait holds up a collective. Waits overlap, so a rank's CPU time is the floor."""
    waited_us = sum(reading.waited_us for reading in readings)
    return [
        max(reading.elapsed_us - waited_us, min(reading.computed_us, reading.elapsed_us))
        for reading in readings
    ]
