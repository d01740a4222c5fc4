"""Small batches with the corners of variable batch sizes, which most workloads never reach.

Each comes with a workload of its own. That has the real one's types, pooling, optimizer and layout,
a few of its tables cut down to a few rows, and sizes that describe the batch truthfully, so that a
backend which cannot take such a batch can tell.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev

import numpy as np

from embbench.workload.batches import FeatureInput, HostBatch, assemble
from embbench.workload.inputs import draw_weights, with_matrix
from embbench.workload.spec import SKEW_FIELDS, Workload
from embbench.workload.summary import NO_MODEL

_MOST_DIMS = 5
_FEWEST_ROWS = 128
_LARGEST_ALIGNMENT = 1024  # of a number of rows
_MOST_RANKS = 3
_LONGEST_FIXED_BAG = 64
# The bag lengths of one feature on one rank. The long bags are just past a power of two.
_UNEVEN_CELLS = ([0, 3, 1, 0, 0, 7, 2, 33, 0], [2, 0, 5, 1, 17], [1])
_SPARSE_ROWS = ([0, 3, 0, 2, 0], [0, 0, 0, 3, 0])  # samples of one feature, by rank

_Lengths = list[list[list[int]]]  # of each bag, by feature and rank


@dataclass(frozen=True)
class Edge:
    corners: str  # as a message names them
    workload: Workload
    lengths: _Lengths

    def batch(self) -> HostBatch:
        """Each feature reads its table's first and last row, and has duplicates near and far."""
        workload, rng = self.workload, np.random.default_rng(self.workload.seed)
        features = []
        for table, cells in zip(workload.feature_tables, self.lengths, strict=True):
            lengths = np.array([length for cell in cells for length in cell], dtype=np.int64)
            indices = rng.integers(workload.rows[table], size=lengths.sum())
            indices[2:3] = 0
            indices[:2] = indices[-1:] = workload.rows[table] - 1
            features.append(FeatureInput(lengths, [indices]))
        batch = assemble(np.array(workload.batch_sizes, dtype=np.int64), features)
        weights = draw_weights(workload, 0, len(batch.indices)) if workload.weighted else None
        return replace(batch, weights=weights)


def edges_of(workload: Workload) -> list[Edge]:
    """The corners are kept apart, so that a backend that declines one still meets the others."""
    features = _some_features(workload)
    usual = [min(max(1, round(workload.bag_size[f])), _LONGEST_FIXED_BAG) for f in features]
    sparse = "ranks with no samples"
    if len(features) > 1:
        sparse += " and a feature with no bags"
    lengths_by_corners = {
        "empty and uneven bags": _uneven(len(features), min(workload.ranks, _MOST_RANKS)),
        sparse: _sparse(usual),
        "a single sample": [[[length]] for length in usual],
    }
    return [
        Edge(corners, _cut_down(workload, features, lengths), lengths)
        for corners, lengths in lengths_by_corners.items()
    ]


def few_rows(workload: Workload, tables: Sequence[int], fewest: int) -> tuple[int, ...]:
    """Small sizes for these tables, which a kernel that needs aligned sizes takes as it does the
    real ones. The powers of two that divide a table's rows still do. So do those that divide the
    rows of all tables of one dim, which a function gets as one stack. `fewest` is a power of two.
    """
    real_stacks: Counter[int] = Counter()
    for rows, dim in zip(workload.rows, workload.dim, strict=True):
        real_stacks[dim] += rows
    alignments = {dim: math.gcd(rows, _LARGEST_ALIGNMENT) for dim, rows in real_stacks.items()}
    sizes: dict[int, int] = {}
    stacks: Counter[int] = Counter()
    for table in tables:
        rows, dim = workload.rows[table], workload.dim[table]
        step = max(fewest, math.gcd(rows, _LARGEST_ALIGNMENT), alignments[dim])
        sizes[table] = min(rows, step + rows % step)
        stacks[dim] += sizes[table]
    for dim, last in {workload.dim[table]: table for table in tables}.items():
        sizes[last] += -stacks[dim] % alignments[dim]
    return tuple(sizes.values())


def _some_features(workload: Workload) -> list[int]:
    """Up to two features each of the first table, the last, a shared one, and a table for each of
    several dims from the narrowest to the widest.
    """
    readers = workload.features_by_table()
    table_with = {dim: table for table, dim in enumerate(workload.dim)}
    dims = sorted(table_with)
    places = np.linspace(0, len(dims) - 1, _MOST_DIMS).round().astype(int)
    shared = [table for table, features in enumerate(readers) if len(features) > 1]
    tables = {0, workload.tables - 1, *shared[:1], *(table_with[dims[place]] for place in places)}
    return sorted(feature for table in tables for feature in readers[table][:2])


def _uneven(features: int, ranks: int) -> _Lengths:
    lengths = [
        [_UNEVEN_CELLS[(feature + rank) % len(_UNEVEN_CELLS)] for rank in range(ranks)]
        for feature in range(features)
    ]
    lengths[-1][-1] = _UNEVEN_CELLS[0]  # so that the batch ends with an empty bag, as it begins
    if features > 2:
        lengths[-2] = [[0, 0]] * ranks  # a feature with bags, and no lookups
    return lengths


def _sparse(usual: list[int]) -> _Lengths:
    lengths = [
        [[length] * samples for samples in _SPARSE_ROWS[feature % len(_SPARSE_ROWS)]]
        for feature, length in enumerate(usual)
    ]
    if len(lengths) > 1:
        lengths[len(lengths) // 2] = [[] for _ in lengths[0]]
    return lengths


def _cut_down(workload: Workload, features: list[int], lengths: _Lengths) -> Workload:
    tables = sorted({workload.feature_tables[feature] for feature in features})
    matrix = tuple(tuple(map(len, cells)) for cells in lengths)
    # A feature with no bags keeps its bag size, since 0 would say that it has empty ones.
    bags: list[Sequence[float]] = [
        [length for cell in cells for length in cell] or [workload.bag_size[feature]]
        for feature, cells in zip(features, lengths, strict=True)
    ]
    feature_names = workload.feature_names or range(workload.features)
    table_names = workload.table_names or range(workload.tables)
    return with_matrix(
        workload,
        matrix,
        name=f"{workload.name}.edges",
        batch_size=tuple(map(fmean, matrix)),
        batch_std=tuple(map(pstdev, matrix)),
        bag_size=tuple(map(fmean, bags)),
        bag_std=tuple(map(pstdev, bags)),
        **{name: getattr(Workload, name) * len(features) for name in SKEW_FIELDS},
        feature_tables=tuple(tables.index(workload.feature_tables[f]) for f in features),
        feature_names=tuple(str(feature_names[feature]) for feature in features),
        table_names=tuple(str(table_names[table]) for table in tables),
        rows=few_rows(workload, tables, _FEWEST_ROWS),
        dim=tuple(workload.dim[table] for table in tables),
        batches=1,
        part=NO_MODEL,
    )
