"""Tables placed on ranks, and the parts of a workload and a batch that this makes."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embbench.workload.batches import HostBatch, draw_matrices, starts_of
from embbench.workload.draws import Ints
from embbench.workload.footprint import table_bytes
from embbench.workload.spec import FIELDS, Workload
from embbench.workload.summary import Shard, Sharding
from embbench.workload.traffic import element_bytes, forward_bytes

_NAMED_FEATURES = 3


@dataclass(frozen=True)
class Part:
    """Some features of a workload as a workload of their own, whose table i is `tables[i]` of the
    whole.
    """

    workload: Workload
    features: list[int]
    tables: list[int]


def part_of(workload: Workload, features: Sequence[int]) -> Part:
    tables = sorted({workload.feature_tables[feature] for feature in features})
    numbers = {table: number for number, table in enumerate(tables)}
    chosen = {"table": tables, "feature": features}
    lists = {
        name: tuple(getattr(workload, name)[n] for n in chosen[one.per])
        for name, one in FIELDS.items()
        if one.per
    }
    rows = draw_matrices(workload)[0][list(features)]
    part = replace(
        workload,
        **lists,  # type: ignore[arg-type]
        features=len(features),
        batch_sizes=tuple(map(tuple, rows.tolist())),
        feature_tables=tuple(numbers[workload.feature_tables[feature]] for feature in features),
        feature_names=tuple(map(workload.feature_name, features)),
        table_names=(),
    )
    return Part(part, list(features), tables)


def select(batch: HostBatch, features: Sequence[int], rank: int | None = None) -> HostBatch:
    """Some features of a batch, with the samples of all ranks or of one."""
    ranks = slice(None) if rank is None else slice(rank, rank + 1)
    bounds = []
    for feature in features:
        offsets, firsts = batch.offsets_of(feature), starts_of(batch.matrix[feature])
        bounds.append(offsets if rank is None else offsets[firsts[rank] : firsts[rank + 1] + 1])
    spans = [slice(offsets[0], offsets[-1]) for offsets in bounds]
    return HostBatch(
        batch.matrix[list(features), ranks],
        starts_of(np.concatenate([np.diff(offsets) for offsets in bounds])),
        np.concatenate([batch.indices[span] for span in spans]),
        None if batch.weights is None else np.concatenate([batch.weights[span] for span in spans]),
    )


def features_by_owner(workload: Workload, owners: Sequence[int]) -> list[list[int]]:
    owned: list[list[int]] = [[] for _ in range(workload.ranks)]
    for feature, table in enumerate(workload.feature_tables):
        owned[owners[table]].append(feature)
    return owned


def exchange_elements(
    workload: Workload, owners: Sequence[int], matrix: Ints, rank: int
) -> tuple[Ints, Ints]:
    """How many output elements a rank sends to each rank in forward, and how many it receives from
    each.
    """
    blocks = matrix * np.array(workload.feature_dims)[:, None]
    owner = np.array(owners)[list(workload.feature_tables)]
    received = np.zeros(workload.ranks, dtype=np.int64)
    np.add.at(received, owner, blocks[:, rank])
    return blocks[owner == rank].sum(axis=0), received


def round_robin(workload: Workload) -> list[int]:
    return [table % workload.ranks for table in range(workload.tables)]


def balanced(workload: Workload, matrix: Ints, lookups: Ints) -> list[int]:
    """The table that moves most bytes first, each to the rank with least so far."""
    costs = np.bincount(workload.feature_tables, _feature_bytes(workload, matrix, lookups))
    loads = [(0.0, rank) for rank in range(workload.ranks)]
    owners = [0] * workload.tables
    for table in np.argsort(-costs, kind="stable").tolist():
        load, lightest = loads[0]
        owners[table] = lightest
        heapq.heapreplace(loads, (load + costs[table], lightest))
    return owners


def _feature_bytes(workload: Workload, matrix: Ints, lookups: Ints) -> Ints:
    return forward_bytes(workload, matrix.sum(axis=1, keepdims=True), lookups[:, None])[:, 0]


def count_sharding(
    workload: Workload, plan: str, owners: list[int], matrix: Ints, lookups: Ints
) -> Sharding:
    """`lookups` has a count for each feature.

    What a rank keeps for itself is neither sent nor received.
    """
    moved = _feature_bytes(workload, matrix, lookups)
    blocks = (
        matrix * np.array(workload.feature_dims)[:, None] * element_bytes(workload.output_dtype)
    )
    needed = blocks.sum(axis=0)
    shards = []
    for rank, features in enumerate(features_by_owner(workload, owners)):
        tables = sorted({workload.feature_tables[feature] for feature in features})
        kept = int(blocks[features, rank].sum())
        total = int(moved[features].sum())
        heaviest = sorted(features, key=lambda feature: -moved[feature])[:_NAMED_FEATURES]
        shards.append(
            Shard(
                rank,
                tables,
                len(features),
                table_bytes(workload, tables),
                int(lookups[features].sum()),
                total,
                sent_bytes=int(blocks[features].sum()) - kept,
                received_bytes=int(needed[rank]) - kept,
                heaviest_features={
                    workload.feature_name(f): round(float(moved[f]) / total, 4)
                    for f in heaviest
                    if total
                },
            )
        )
    return Sharding(plan, workload.ranks, owners, shards)
