"""The duplication at which VBE and the repeated lookups take the same time.

A contest is the ratio of the repeated lookups' time to VBE's. Estimates are given by VBE's lookups.
"""

from collections.abc import Mapping
from itertools import pairwise

from embbench.analysis.stats.estimates import Estimate


def never_pays(contests: Mapping[int, Estimate]) -> bool:
    return all(each.high is not None and each.high < 1 for each in contests.values())


def break_even(
    contests: Mapping[int, Estimate], repeated_lookups: int
) -> tuple[float, float, float] | None:
    """The duplication, and the two ends of its interval.

    The ends are where the ends of the ratios' intervals cross 1. So there is no answer unless VBE
    was shown faster at some duplication.
    """
    ratios, highs, lows = {}, {}, {}
    for lookups, each in contests.items():
        if each.low is None or each.high is None:
            return None
        ratios[lookups], highs[lookups], lows[lookups] = each.ratio, each.high, each.low
    middle, most, fewest = map(_lookups_at_a_tie, (ratios, highs, lows))
    if not (middle and most and fewest):
        return None
    return repeated_lookups / middle, repeated_lookups / most, repeated_lookups / fewest


def _lookups_at_a_tie(ratios: Mapping[int, float]) -> float | None:
    """The full batch stays as it is, so between two measured points VBE's time is taken as linear
    in its lookups.
    """
    points = sorted(((lookups, 1 / ratio) for lookups, ratio in ratios.items()), reverse=True)
    if points[0][1] <= 1:
        return points[0][0]
    for (more, slower), (fewer, quicker) in pairwise(points):
        if quicker < 1:
            return fewer + (more - fewer) * (1 - quicker) / (slower - quicker)
    return None
