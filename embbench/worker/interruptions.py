"""Leaves out the samples that another process disturbed, where enough others remain.

A wait for a core is taken off a sample's time, but the caches cool meanwhile. That can nearly
double the rest of a short call, and the call after it.
"""

from statistics import median

_SHORTEST_WAIT_NS = 200_000  # the system's own chores take less, and do no harm
_FEWEST_KEPT, _LEAST_SHARE_KEPT = 9, 0.1
# A long call is interrupted more often than a short one. If the others are this much quicker, the
# kernel's own calls differ, and keeping the quick ones would flatter it.
_MOST_GAIN = 3


def places_to_keep(
    times_us: list[float], waits_ns: list[int], batches: int, fewest: int
) -> list[int]:
    """Whole rotations of undisturbed samples, or else every sample.

    `waits_ns` is how long the thread waited between the end of the sample before and of this one.
    """
    everything = list(range(len(times_us)))
    waited = [wait_ns >= _SHORTEST_WAIT_NS for wait_ns in waits_ns]
    by_batch = [
        [
            place
            for place in everything[batch::batches]
            if not any(waited[max(0, place - 1) : place + 1])
        ]
        for batch in range(batches)
    ]
    kept = [place for rotation in zip(*by_batch, strict=False) for place in rotation]
    if len(kept) < max(fewest, _FEWEST_KEPT, _LEAST_SHARE_KEPT * len(times_us)):
        return everything
    is_typical = median(times_us) <= _MOST_GAIN * median(times_us[place] for place in kept)
    return kept if is_typical else everything
