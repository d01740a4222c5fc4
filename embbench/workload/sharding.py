"""Tables placed on ranks, and the parts of a workload and a batch that this makes."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embbench.errors import blaming
from embbench.workload.batches import HostBatch, draw_matrices, starts_of
from embbench.workload.draws import Ints
from embbench.workload.footprint import table_bytes
from embbench.workload.spec import FIELDS, Workload
from embbench.workload.summary import Shard, Sharding
from embbench.workload.traffic import element_bytes, forward_bytes
from embbench.workload.values import check_cells

_NAMED_FEATURES = 3
_DIM_MULTIPLE = 4  # FBGEMM needs a shard's dim to be a multiple of this

ShardOwners = Sequence[Sequence[int]]  # for each table, the rank of each of its column shards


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
        name: tuple(getattr(workload, name)[n] for n in chosen[declaration.per])
        for name, declaration in FIELDS.items()
        if declaration.per
    }
    matrix = workload.batch_sizes or draw_matrices(replace(workload, batches=1))[0].tolist()
    part = replace(
        workload,
        **lists,  # type: ignore[arg-type]
        features=len(features),
        batch_sizes=tuple(tuple(matrix[feature]) for feature in features),
        feature_tables=tuple(numbers[workload.feature_tables[feature]] for feature in features),
        feature_names=tuple(map(workload.feature_name, features)),
        table_names=tuple(map(workload.table_name, tables)),
    )
    if workload.job:
        part = replace(part, job=workload.job.of_features(features))
    if workload.step_sizes:
        part = _with_its_steps(part, features)
    if workload.trace:
        in_the_file = workload.select_features or range(workload.features)
        part = replace(part, select_features=tuple(in_the_file[feature] for feature in features))
        part = _with_its_replayed_steps(part)
    return Part(part, list(features), tables)


def _with_its_replayed_steps(part: Workload) -> Workload:
    """Keeps the steps in which it has bags. A trace's matrix and bag sizes are the first one's."""
    if not part.job or part.job.lookups is None:
        return part
    timed = part.job.at(
        np.searchsorted(part.job.numbers, part.steps) if part.steps else slice(part.batches)
    )
    own = timed.at(np.flatnonzero(timed.sizes.any(axis=(1, 2))))
    if len(own) in (0, len(timed)) or own.lookups is None:
        return part
    bag_sizes = own.lookups[0].sum(axis=1) / np.maximum(own.sizes[0].sum(axis=1), 1)
    return replace(
        part,
        steps=tuple(own.numbers.tolist()),
        batches=len(own),
        batch_sizes=own.matrix(0),
        bag_size=tuple(bag_sizes.tolist()),
    )


def _with_its_steps(part: Workload, features: Sequence[int]) -> Workload:
    """Keeps the steps in which these features have bags."""
    own = {
        number: tuple(matrix[feature] for feature in features)
        for number, matrix in zip(part.steps, part.step_sizes, strict=True)
    }
    own = {number: matrix for number, matrix in own.items() if any(map(any, matrix))} or own
    matrices = tuple(own.values())
    return replace(
        part, steps=tuple(own), step_sizes=matrices, batch_sizes=matrices[0], batches=len(own)
    )


@dataclass(frozen=True)
class ColumnShards:
    """A workload with a table for each column shard. A feature is looked up in every shard."""

    workload: Workload
    features: list[int]  # for each feature here, its number in the whole workload
    tables: list[int]  # for each shard, its table's number in the whole workload
    owners: list[int]


def split_columns(workload: Workload, shard_owners: ShardOwners) -> ColumnShards:
    with blaming("with a feature for each column shard"):
        shard_features = sum(len(shard_owners[table]) for table in workload.feature_tables)
        check_cells(shard_features, workload.ranks)
    tables = [table for table, ranks in enumerate(shard_owners) for _ in ranks]
    owners = [rank for ranks in shard_owners for rank in ranks]
    if len(tables) == workload.tables:
        return ColumnShards(workload, list(range(workload.features)), tables, owners)
    readers = workload.features_by_table()
    features = [feature for table in tables for feature in readers[table]]
    dims = [workload.dim[table] // len(shard_owners[table]) for table in tables]
    places = [place for ranks in shard_owners for place in range(len(ranks))]
    columns = [
        "" if dim == workload.dim[table] else f"[{place * dim}:{(place + 1) * dim}]"
        for table, dim, place in zip(tables, dims, places, strict=True)
    ]
    shards = [shard for shard, table in enumerate(tables) for _ in readers[table]]
    split = replace(
        part_of(workload, features).workload,
        rows=tuple(workload.rows[table] for table in tables),
        dim=tuple(dims),
        feature_tables=tuple(shards),
        table_names=tuple(workload.table_name(t) + columns[n] for n, t in enumerate(tables)),
        feature_names=tuple(
            workload.feature_name(feature) + columns[shard]
            for feature, shard in zip(features, shards, strict=True)
        ),
    )
    return ColumnShards(split, features, tables, owners)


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
    """Takes the tables by falling bytes moved, and gives each to the least loaded rank."""
    costs = np.bincount(workload.feature_tables, _feature_bytes(workload, matrix, lookups))
    loads = [(0.0, rank) for rank in range(workload.ranks)]
    owners = [0] * workload.tables
    for table in np.argsort(-costs, kind="stable").tolist():
        load, lightest = loads[0]
        owners[table] = lightest
        heapq.heapreplace(loads, (load + costs[table], lightest))
    return owners


def column_wise(workload: Workload, matrix: Ints, lookups: Ints) -> list[list[int]]:
    """Cuts each table into a shard for each rank, as far as its dim allows, and balances them."""
    counts = [
        max(n for n in range(1, workload.ranks + 1) if n == 1 or dim % (n * _DIM_MULTIPLE) == 0)
        for dim in workload.dim
    ]
    shards = split_columns(workload, [[0] * count for count in counts])
    owners = iter(balanced(shards.workload, matrix[shards.features], lookups[shards.features]))
    return [[next(owners) for _ in range(count)] for count in counts]


def _feature_bytes(workload: Workload, matrix: Ints, lookups: Ints) -> Ints:
    return forward_bytes(workload, matrix.sum(axis=1, keepdims=True), lookups[:, None])[:, 0]


def count_sharding(
    whole: Workload, plan: str, shard_owners: ShardOwners, matrix: Ints, lookups: Ints
) -> Sharding:
    """`lookups` has a count for each feature.

    What a rank keeps for itself is neither sent nor received.
    """
    split = split_columns(whole, shard_owners)
    workload, matrix, lookups = split.workload, matrix[split.features], lookups[split.features]
    moved = _feature_bytes(workload, matrix, lookups)
    blocks = (
        matrix * np.array(workload.feature_dims)[:, None] * element_bytes(workload.output_dtype)
    )
    needed = blocks.sum(axis=0)
    shards = []
    for rank, features in enumerate(features_by_owner(workload, split.owners)):
        tables = sorted({workload.feature_tables[feature] for feature in features})
        kept = int(blocks[features, rank].sum())
        total = int(moved[features].sum())
        heaviest = sorted(features, key=lambda feature: -moved[feature])[:_NAMED_FEATURES]
        shards.append(
            Shard(
                rank,
                sorted({split.tables[table] for table in tables}),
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
    first_owners = [ranks[0] for ranks in shard_owners]
    return Sharding(
        plan,
        workload.ranks,
        first_owners,
        shards,
        shard_owners=list(map(list, shard_owners)),
        table_names=list(map(whole.table_name, range(whole.tables))),
    )
