"""VBE against repeated lookups: the ratio of their times, and the duplication at which it is 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

from embbench.analysis.stats.estimates import Samples, finite_exp
from embbench.workload.draws import Floats


@dataclass(frozen=True)
class Contest:
    """The interval is that of the ratio. A single process gives none."""

    vbe_us: float
    repeated_us: float
    low: float | None = None
    high: float | None = None

    @property
    def ratio(self) -> float:
        return self.repeated_us / self.vbe_us


def contest(vbe: Samples, repeated: Samples, error_rate: float) -> Contest:
    """Both times are geometric means over the same turns, so the ratio is their quotient."""
    logs = np.array([_mean_logs(*process) for process in zip(vbe, repeated, strict=True)])
    vbe_us, repeated_us = np.exp(logs.mean(axis=0)).tolist()
    if (processes := len(logs)) < 2:
        return Contest(vbe_us, repeated_us)
    ratios = logs[:, 1] - logs[:, 0]
    noise = stdtrit(processes - 1, 1 - error_rate / 2) * ratios.std(ddof=1) / math.sqrt(processes)
    return Contest(
        vbe_us, repeated_us, finite_exp(ratios.mean() - noise), finite_exp(ratios.mean() + noise)
    )


def _mean_logs(*ways: object) -> Floats:
    """Of the middle half of the turns by their ratio. A hiccup in either way falls outside it."""
    logs = np.log(np.array(ways))
    turns = np.argsort(logs[1] - logs[0])
    cut = (len(turns) + 1) // 4
    means: Floats = logs[:, turns[cut : len(turns) - cut]].mean(axis=1)
    return means


def never_pays(contests: Mapping[int, Contest]) -> bool:
    return all(each.high is not None and each.high < 1 for each in contests.values())


def break_even(
    contests: Mapping[int, Contest], repeated_lookups: int
) -> tuple[float, float, float] | None:
    """The duplication, and the two ends of its interval. `contests` are by VBE's lookups.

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
