"""Mean and std of batch sizes.

Sizes become a float64 tensor first. torch.std refuses integers, and float32 cannot hold sizes above
2^24, which production features pass.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch

from embbench.errors import blaming
from embbench.workload import values
from embbench.workload.draws import Floats, Ints
from embbench.workload.steps import StepSizes, StepWork, holds_steps
from embbench.workload.summary import Stats

_PERCENTILES = (50, 95, 99)
_CELLS_AT_ONCE = 2**22  # so that the float64 copy of a long job is never made whole


@dataclass(frozen=True)
class BatchSizeStats:
    overall: Stats
    per_feature: list[Stats]
    per_rank: list[Stats]
    padding_waste: float
    rank_imbalance: float
    steps: int = 1
    typical_step: int = 0
    worst_step: int = 0


def batch_size_stats(batch_size_per_feature_per_rank: Any) -> BatchSizeStats:
    """Statistics of a matrix with a row per feature and a column per rank, or of one for each step.

    It takes lists, arrays and tensors. A flat list is one rank. A ragged, negative, fractional or
    all-zero matrix raises UserError.
    """
    given = batch_size_per_feature_per_rank
    with blaming("batch_size_per_feature_per_rank"):
        steps = StepSizes.checked(given if holds_steps(given) else np.array([values.matrix(given)]))
    work = StepWork(steps)
    typical = work.typical()
    stats = size_stats(steps.sizes, steps.sizes[typical])
    return replace(stats, steps=len(steps), typical_step=typical, worst_step=work.worst())


def size_stats(sizes: Ints, typical: Ints) -> BatchSizeStats:
    """`sizes` are [step, feature, rank]. Totals, padding and imbalance are those of `typical`."""
    overall, per_feature = stats_by_feature(sizes, typical)
    per_rank = _stats_by_row(sizes.swapaxes(1, 2), typical.T)
    padded = len(typical) * max(stats.total for stats in per_feature)
    return BatchSizeStats(
        overall,
        per_feature,
        per_rank,
        padding_waste=(padded - overall.total) / padded,
        rank_imbalance=max(stats.total for stats in per_rank) * len(per_rank) / overall.total,
    )


def stats_by_feature(counts: Ints, typical: Ints) -> tuple[Stats, list[Stats]]:
    """Of all the cells, and of each feature's."""
    per_feature = _stats_by_row(counts, typical)
    return replace(_overall(counts, per_feature), total=int(typical.sum())), per_feature


def _stats_by_row(counts: Ints, typical: Ints) -> list[Stats]:
    rows = zip(stats_of_each(counts.swapaxes(0, 1)), typical.sum(axis=1).tolist(), strict=True)
    return [replace(stats, total=total) for stats, total in rows]


def stats_of(counts: Ints) -> Stats:
    """Without percentiles, which would cost a sort."""
    if not counts.size:
        return Stats(0.0, 0.0, 0, 0, 0)
    return Stats(*(column.item() for column in moments_by_row(counts[None]).values()))


def _overall(sizes: Ints, per_feature: list[Stats]) -> Stats:
    if sizes.size <= _CELLS_AT_ONCE:
        return stats_of_each(sizes[None])[0]
    stats = pooled(per_feature, [sizes.size // len(per_feature)] * len(per_feature))
    return Stats(*astuple(stats)[:5], *_percentiles(sizes.reshape(1, -1))[0].tolist())


def stats_of_each(groups: Ints) -> list[Stats]:
    """Statistics of each entry along the first axis."""
    stats: list[Stats] = []
    step = max(1, _CELLS_AT_ONCE // groups[0].size)
    for start in range(0, len(groups), step):
        counts = groups[start : start + step].reshape(-1, groups[0].size)
        columns = *moments_by_row(counts).values(), *_percentiles(counts).T
        stats += map(Stats, *(column.tolist() for column in columns))
    return stats


def moments_by_row(counts: Ints) -> dict[str, np.ndarray]:
    """The first five fields of `Stats`, as columns."""
    floats = torch.from_numpy(counts.astype(np.float64))
    return {
        "mean": floats.mean(dim=1).numpy(),
        "std": floats.std(dim=1, correction=1 if counts.shape[1] > 1 else 0).numpy(),
        "min": counts.min(axis=1),
        "max": counts.max(axis=1),
        "total": counts.sum(axis=1),
    }


def _percentiles(counts: Ints) -> Floats:
    """Of each row, interpolated linearly. Sorting narrow integers is faster than selecting."""
    ordered: Ints = counts.astype(np.int32 if counts.max() < 2**31 else np.int64)
    ordered.sort(axis=1)
    places = np.array(_PERCENTILES) / 100 * (counts.shape[1] - 1)
    below, above = ordered[:, np.floor(places).astype(int)], ordered[:, np.ceil(places).astype(int)]
    percentiles: Floats = (below + (above - below) * (places % 1)).round(6)
    return percentiles


def pooled(parts: Sequence[Stats], counts: Sequence[int]) -> Stats:
    """The statistics of several groups taken together, without holding their values."""
    groups = [
        (count, *astuple(part)[:5]) for part, count in zip(parts, counts, strict=True) if count
    ]
    sizes, means, stds, least, most, totals = map(np.array, zip(*groups, strict=True))
    mean = math.fsum(means * sizes) / sum(counts)
    squares = math.fsum((sizes - 1) * stds**2 + sizes * (means - mean) ** 2)
    std = math.sqrt(squares / max(1, sum(counts) - 1))
    return Stats(mean, std, int(least.min()), int(most.max()), sum(totals.tolist()))
