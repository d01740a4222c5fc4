"""The duplication at which VBE starts to pay."""

from collections.abc import Mapping
from itertools import pairwise


def break_even(relative_times: Mapping[int, float], repeated_lookups: int) -> float | None:
    """`relative_times` are VBE's over the repeated lookups', by how many lookups VBE makes.

    The full batch stays as it is, so between two measured points VBE's time is taken as linear in
    its lookups. None if it is slower at all of them.
    """
    points = sorted(relative_times.items(), reverse=True)
    if points[0][1] <= 1:
        return repeated_lookups / points[0][0]
    for (more, slower), (fewer, quicker) in pairwise(points):
        if quicker < 1:
            lookups = fewer + (more - fewer) * (1 - quicker) / (slower - quicker)
            return repeated_lookups / lookups
    return None
