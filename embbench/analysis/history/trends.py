"""Steps and drift in one series of runs, and how large a change it could hide."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from statistics import fmean

import numpy as np

from embbench.analysis.stats.estimates import Estimate, Run, judge, shared_probes, unpaired
from embbench.workload.draws import Floats

_WINDOW = 8  # commits on either side that a change is judged on
_FEWEST_FOR_DRIFT = 4
TESTS_PER_BOUNDARY = 3  # a step between windows, a spike, and drift
# A change this many half-widths beyond the tolerance is found about four times in five.
_LIKELY_FOUND = 1.3


@dataclass(frozen=True)
class Trend:
    points: Sequence[Sequence[Run]]  # the runs of each commit, oldest first
    tolerance: float
    error_rate: float

    def steps(self) -> dict[int, Estimate]:
        """By the first point at the new level. Each step splits the series for the next search."""
        if not self.points:
            return {}
        probes = shared_probes(list(chain(*self.points)))
        levels = np.array(
            [fmean(run.levels(probes).mean() for run in runs) for runs in self.points]
        )
        by_split, segments = {}, [(0, len(self.points))]
        while segments:
            start, stop = segments.pop()
            for offset, window in _candidates(levels[start:stop]):
                split = start + offset
                first, end = max(start, split - window), min(stop, split + window)
                estimate = self._change(slice(first, split), slice(split, end))
                if self._counts(estimate) and _is_sudden(levels[first:end], split - first):
                    by_split[split] = estimate
                    segments += [(start, split), (split, stop)]
                    break
        return dict(sorted(by_split.items()))

    def drift(self, steps: Sequence[int]) -> Iterator[tuple[int, int, Estimate]]:
        """For each stretch between steps whose ends differ: its first point, and its last."""
        for start, stop in pairwise([0, *steps, len(self.points)]):
            if stop - start < _FEWEST_FOR_DRIFT:
                continue
            window = min(_WINDOW, (stop - start) // 2)
            estimate = self._change(slice(start, start + window), slice(stop - window, stop))
            if self._counts(estimate):
                yield start, stop - 1, estimate

    def without(self, steps: Mapping[int, Estimate]) -> "Trend":
        """The series with these steps levelled out, so that they do not count as noise."""
        shifts = accumulate(
            math.log(steps[point].ratio) if point in steps else 0.0
            for point in range(len(self.points))
        )
        levelled = [
            [replace(run, times=run.times - shift) for run in runs]
            for runs, shift in zip(self.points, shifts, strict=True)
        ]
        return replace(self, points=levelled)

    def smallest_visible(self, split: int) -> float | None:
        """The lasting slowdown at that point, as a ratio, which would probably be found."""
        if not 0 < split < len(self.points):
            return None
        estimate = self._change(
            slice(max(0, split - _WINDOW), split), slice(split, split + _WINDOW)
        )
        if estimate.low is None:
            return None
        return (1 + self.tolerance) * math.exp(min(_LIKELY_FOUND * estimate.noise, 30))

    def _change(self, before: slice, after: slice) -> Estimate:
        earlier, later = list(chain(*self.points[before])), list(chain(*self.points[after]))
        return unpaired(earlier, later, self.error_rate)

    def _counts(self, estimate: Estimate) -> bool:
        return judge(estimate, self.tolerance) in ("slower", "faster")


def _candidates(levels: Floats) -> Iterator[tuple[int, int]]:
    """The best split between windows; then the largest jump, which finds a spike."""
    if len(levels) < 2:
        return
    totals = np.concatenate([[0], np.cumsum(levels)])
    splits = np.arange(1, len(levels))
    for window in (_WINDOW, 1):
        before, after = np.minimum(splits, window), np.minimum(len(levels) - splits, window)
        mean_before = (totals[splits] - totals[splits - before]) / before
        mean_after = (totals[splits + after] - totals[splits]) / after
        evidence = np.abs(mean_after - mean_before) / np.sqrt(1 / before + 1 / after)
        yield int(splits[np.argmax(evidence)]), window


def _is_sudden(levels: Floats, split: int) -> bool:
    """Whether a step fits better than a slope does. No one commit is to blame for a slope."""
    if len(levels) <= 2:
        return True
    as_a_step = sum(float(part.var()) * len(part) for part in (levels[:split], levels[split:]))
    positions = np.arange(len(levels))
    slope = np.polynomial.Polynomial.fit(positions, levels, 1)
    return as_a_step <= float(np.sum((levels - slope(positions)) ** 2))
