"""Mean and std of batch sizes.

Sizes become a float64 tensor first. torch.std refuses integers, and float32 cannot hold sizes above
2^24, which production features pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from embbench.errors import blaming
from embbench.workload import values
from embbench.workload.draws import Ints
from embbench.workload.summary import Stats


@dataclass(frozen=True)
class BatchSizeStats:
    overall: Stats
    per_feature: list[Stats]
    per_rank: list[Stats]
    padding_waste: float
    rank_imbalance: float


def batch_size_stats(batch_size_per_feature_per_rank: Any) -> BatchSizeStats:
    """Statistics of a matrix with a row per feature and a column per rank: lists, an array or a
    tensor.

    A flat list is one rank. A ragged, negative, fractional or all-zero matrix raises UserError.
    """
    with blaming("batch_size_per_feature_per_rank"):
        return matrix_stats(
            np.array(values.matrix(batch_size_per_feature_per_rank), dtype=np.int64)
        )


def matrix_stats(matrix: Ints) -> BatchSizeStats:
    overall = stats_of(matrix)
    per_feature = _row_stats(matrix)
    per_rank = _row_stats(matrix.T)
    padded = len(per_feature) * max(feature.total for feature in per_feature)
    return BatchSizeStats(
        overall,
        per_feature,
        per_rank,
        padding_waste=(padded - overall.total) / padded,
        rank_imbalance=max(rank.total for rank in per_rank) * len(per_rank) / overall.total,
    )


def stats_of(counts: Ints) -> Stats:
    return _row_stats(counts.reshape(1, -1))[0] if counts.size else Stats(0.0, 0.0, 0, 0, 0)


def _row_stats(counts: Ints) -> list[Stats]:
    floats = torch.tensor(counts, dtype=torch.float64)
    stds = floats.std(dim=1, correction=1 if counts.shape[1] > 1 else 0)
    columns = (floats.mean(dim=1), stds, counts.min(axis=1), counts.max(axis=1), counts.sum(axis=1))
    return [Stats(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def pooled(parts: Sequence[Stats], counts: Sequence[int]) -> Stats:
    """The statistics of several groups taken together, without holding their values."""
    groups = [(part, count) for part, count in zip(parts, counts, strict=True) if count]
    size, total = sum(counts), sum(part.total for part in parts)
    mean = total / size
    squares = math.fsum(
        (count - 1) * part.std**2 + count * (part.mean - mean) ** 2 for part, count in groups
    )
    std = math.sqrt(squares / (size - 1)) if size > 1 else 0.0
    return Stats(
        mean, std, min(part.min for part, _ in groups), max(part.max for part, _ in groups), total
    )
