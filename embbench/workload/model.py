"""A model's whole tables, their shards under a plan, and the kernel calls that TorchRec then makes.

    sharding          a shard holds          it looks up
    table-wise        the table              every rank's bags
    column-wise       some columns           every rank's bags
    row-wise          some rows              every rank's bags, with the ids in its rows
    table-row-wise    some rows, in a host   the same, with the ranks in a staggered order
    grid              both, over hosts       the same
    data-parallel     a copy                 its own rank's bags

With replica groups, each group holds every table and serves only its own ranks.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from statistics import fmean
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming
from embbench.lists import listed_up_to
from embbench.notes import InputNote, Note
from embbench.workload.build import check_together
from embbench.workload.byte_counts import element_bytes, forward_bytes, row_bytes
from embbench.workload.draws import Ints, rounded
from embbench.workload.inputs import batches_of, in_model, part_of, typical_inputs, typical_number
from embbench.workload.spec import DENSE, KERNEL_FIELDS, Workload
from embbench.workload.summary import ModelPart, Prediction, RankLoad, Shard, Sharding
from embbench.workload.values import check_cells, dotted

TABLE_WISE, COLUMN_WISE, ROW_WISE = "table-wise", "column-wise", "row-wise"
TABLE_ROW_WISE, GRID, DATA_PARALLEL = "table-row-wise", "grid", "data-parallel"
BY_ROWS = (ROW_WISE, TABLE_ROW_WISE, GRID)
SHARDINGS = {  # by the planner's abbreviations
    "TW": TABLE_WISE,
    "CW": COLUMN_WISE,
    "TWCW": "table-column-wise",
    "RW": ROW_WISE,
    "TWRW": TABLE_ROW_WISE,
    "GS": GRID,
    "DP": DATA_PARALLEL,
}
ABBREVIATIONS = {name: short for short, name in SHARDINGS.items()}
STRATEGIES = ("balanced", "round-robin", COLUMN_WISE, ROW_WISE)
DIM_MULTIPLE = 4  # FBGEMM needs a shard's dim to be a multiple of this
# Tables that share a call must agree in these. Their kind of memory may differ.
_OF_A_CALL = [name for name in KERNEL_FIELDS if name not in ("placement", "cache_ratio")]
_NAMED_FEATURES = 3
_COUNTS_OF_A_RANK = ("features", "table_bytes", "lookups", "sent_bytes", "received_bytes")

Plan = Sequence[Sequence[Shard]]  # the shards of each table, in one replica


@dataclass(frozen=True)
class Table:
    """What a model knows of a table, beside its shape and its features."""

    module: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields in which its calls differ
    notes: tuple[Note, ...] = ()
    shards: tuple[Shard, ...] = ()  # under the plan that its source recorded
    call: str = ""  # as in a shard
    refusal: str | None = None  # why it cannot be replayed
    vbe_steps: frozenset[int] = frozenset()  # if it has any, its other steps are fixed batches


@dataclass(frozen=True)
class Model:
    whole: Workload  # every table whole, with the batches of all ranks
    tables: Sequence[Table]
    replicas: Sequence[Sequence[int]]  # the groups of ranks that each hold all the tables
    predictions: Mapping[int, Prediction] = field(default_factory=dict)  # a planner's, by rank
    missing: Mapping[int, str] = field(default_factory=dict)  # what its source lacks, by rank

    recorded_ranks: int = 0  # of its tables' shards, if --ranks has asked for another number
    copies_are_dense: bool = True  # as in TorchRec, unless --no-dense asks for the fused module

    @classmethod
    def of(cls, workload: Workload) -> "Model":
        return cls(workload, [Table()] * workload.tables, [range(workload.ranks)])

    @property
    def ranks(self) -> int:
        return sum(map(len, self.replicas))

    @property
    def replica_ranks(self) -> int:
        return len(self.replicas[0])

    def unsharded(self, number: int) -> Shard:
        table, rows, dim = self.tables[number], self.whole.rows[number], self.whole.dim[number]
        name = table.shards[0].table if table.shards else self.whole.table_name(number)
        return whole_table(name, table.module, rows, dim, table.call)


def sharding_name(torchrecs: str) -> str:
    return torchrecs.removesuffix("_shard").replace("_", "-")


def whole_table(name: str, module: str, rows: int, dim: int, call: str = "") -> Shard:
    return Shard(
        name, module, dim, rows=rows, row_range=(0, rows), column_range=(0, dim), call=call
    )


def shard_of(
    table: Shard,
    sharding: str,
    rank: int,
    rows: tuple[int, int],
    columns: tuple[int, int],
    copies: int = 1,
) -> Shard:
    """`copies` is how many ranks hold a data-parallel table."""
    rows = min(rows[0], table.rows), min(rows[1], table.rows)  # the last shards may be empty
    return replace(
        table,
        share=(rows[1] - rows[0]) / table.rows / copies,
        is_copy=sharding == DATA_PARALLEL,
        sharding=sharding,
        rank=rank,
        row_range=rows,
        column_range=columns,
    )


def split(table: Shard, sharding: str, ranks: Sequence[int], column_shards: int = 1) -> list[Shard]:
    """Even shards, one for each of `ranks`. A grid lists the ranks of each column shard in turn."""
    if sharding == DATA_PARALLEL:
        whole = table.row_range, table.column_range
        return [shard_of(table, sharding, rank, *whole, len(ranks)) for rank in ranks]
    if sharding not in BY_ROWS:
        column_shards = len(ranks)
    if table.dim % column_shards or len(ranks) % column_shards:
        raise UserError(
            f"its {table.dim} columns do not divide into {column_shards} shards over "
            f"{len(ranks)} ranks"
        )
    row_shards = len(ranks) // column_shards
    block, width = math.ceil(table.rows / row_shards), table.dim // column_shards
    shards = []
    for place, rank in enumerate(ranks):
        column, row = divmod(place, row_shards)
        rows, columns = (row * block, (row + 1) * block), (column * width, (column + 1) * width)
        shards.append(shard_of(table, sharding, rank, rows, columns))
    return shards


def column_shards_of(shards: Sequence[Shard]) -> int:
    return len({shard.column_range for shard in shards})


def served_ranks(shard: Shard, row_shards: int, replica: Sequence[int]) -> tuple[int, ...]:
    """The ranks whose samples the shard gets, in the order of its matrix's columns."""
    if shard.is_copy:
        return (replica[shard.rank],)
    if shard.sharding in (TABLE_ROW_WISE, GRID) and len(replica) % row_shards == 0:
        # A host has a rank for each row shard. First come the first ranks of all the hosts.
        return tuple(rank for first in range(row_shards) for rank in replica[first::row_shards])
    return tuple(replica)


def planned(model: Model, strategy: str) -> Plan:
    """By one of STRATEGIES. A table that a step looks up twice is placed by its first call."""
    ranks, numbers = range(model.replica_ranks), range(model.whole.tables)
    tables = list(map(model.unsharded, numbers))
    if strategy == ROW_WISE:
        return [split(table, ROW_WISE, ranks) for table in tables]
    if strategy == "round-robin":
        owners = [[number % len(ranks)] for number in numbers]
    else:
        most = len(ranks) if strategy == COLUMN_WISE else 1
        owners = _balanced(model, [most_column_shards(table.dim, most) for table in tables])
    first: dict[tuple[str, str], list[int]] = {}
    sharding = COLUMN_WISE if strategy == COLUMN_WISE else TABLE_WISE
    return [
        split(table, sharding, first.setdefault((table.module, table.table), held_by))
        for table, held_by in zip(tables, owners, strict=True)
    ]


def most_column_shards(dim: int, at_most: int) -> int:
    return max(n for n in range(1, at_most + 1) if n == 1 or dim % (n * DIM_MULTIPLE) == 0)


def _balanced(model: Model, counts: list[int]) -> list[list[int]]:
    """Cuts each table into that many column shards. Those that move the most bytes are placed
    first, each on the rank with the least load so far.
    """
    whole = model.whole
    shard = replace(whole, dim=tuple(dim // n for dim, n in zip(whole.dim, counts, strict=True)))
    matrix, lookups = _typical_counts(whole, whole.is_whole_model)
    moved = forward_bytes(shard, matrix.sum(axis=1), lookups)
    costs = np.bincount(whole.feature_tables, moved).repeat(counts)
    loads, owners = np.zeros(model.replica_ranks), [0] * len(costs)
    for place in np.argsort(-costs, kind="stable"):
        owners[place] = int(loads.argmin())
        loads[owners[place]] += costs[place]
    each = iter(owners)
    return [list(islice(each, shards)) for shards in counts]


def _typical_counts(workload: Workload, is_too_large: bool) -> tuple[Ints, Ints]:
    """The typical step's matrix, and each feature's lookups: expected, if it cannot be drawn."""
    if is_too_large:
        matrix = batches_of(workload).matrix(typical_number(workload))
        return matrix, rounded(matrix.sum(axis=1) * workload.bag_size)
    matrix, features = typical_inputs(workload)
    return matrix, np.array([feature.lengths.sum() for feature in features])


def calls_of(model: Model, plan: Plan, owner: int | None = None) -> list[Workload]:
    """The kernel calls of every rank, or of one. A call that would have no bags is not made.

    A rank looks up in one call the shards that agree in their module, settings and sharding.
    """
    if owner is not None and owner >= model.ranks:
        raise UserError(f"--owner: there is no rank {owner} in a world of {model.ranks}")
    whole = model.whole
    if owner is None:
        with blaming("with a feature for each shard"):
            check_cells(sum(len(plan[table]) for table in whole.feature_tables), whole.ranks)
    held: dict[tuple[Any, ...], list[tuple[int, Shard]]] = defaultdict(list)
    for number, shards in enumerate(plan):
        table = model.tables[number]
        kernel = {name: table.settings.get(name, getattr(whole, name)) for name in _OF_A_CALL}
        row_shards = len(shards) // column_shards_of(shards)
        for replica in model.replicas:
            for shard in shards:
                if owner in (None, rank := replica[shard.rank]):
                    # In inference, one process feeds all the devices.
                    served = served_ranks(shard, row_shards, replica) if whole.ranks > 1 else ()
                    width = shard.width if kernel["pooling"] == "none" else None
                    key = (
                        rank,
                        served,
                        table.module,
                        table.call,
                        shard.sharding,
                        width,
                        *kernel.values(),
                    )
                    held[key].append((number, shard))
    by_rank = sorted(held, key=lambda key: key[0])
    calls = [call for key in by_rank for call in _calls(model, key[0], key[1], held[key])]
    owners = {replica[shard.rank] for shard in chain(*plan) for replica in model.replicas}
    return with_counts(calls, () if owner is None else owners)


def with_counts(calls: list[Workload], owners: Collection[int | None]) -> list[Workload]:
    """One model's calls, each saying how many its rank makes, and how many ranks make any.

    So a report can tell when it lacks some. `owners` are those ranks, if only one's calls are here.
    A table's memory counts in the call whose shards have no tag. The chosen steps may lack that
    call, and then another takes its place.
    """
    counts = Counter(call.part.owner for call in calls)
    tags = defaultdict(list)
    for call in calls:
        for shard in call.shards:
            tags[call.part.owner, shard.module, shard.table].append(shard.call)
    return [
        replace(
            call,
            part=replace(call.part, calls=counts[call.part.owner], ranks=len(owners or counts)),
            shards=tuple(
                replace(s, call="")
                if s.call == min(tags[call.part.owner, s.module, s.table])
                else s
                for s in call.shards
            ),
        )
        for call in calls
    ]


def _with_columns(name: str, shard: Shard) -> str:
    first, end = shard.column_range
    return name if shard.width == shard.dim else f"{name}[{first}:{end}]"


def without_columns(feature: str) -> str:
    """A feature's name in its model. That of a column shard ends with its columns, as in [0:32]."""
    return re.sub(r"\[\d+:\d+\]$", "", feature)


def _calls(
    model: Model, rank: int, served: tuple[int, ...], held: list[tuple[int, Shard]]
) -> list[Workload]:
    """One, or none if it has no bags, or two if its module mixed VBE and fixed batches."""
    whole, numbers = model.whole, [number for number, _ in held]
    tables = [model.tables[number] for number in numbers]
    for table in tables:
        if table.refusal:
            raise UserError(table.refusal)
    shards = [_resized(shard, model.unsharded(number)) for number, shard in held]
    settings = dict(tables[0].settings)
    notes = [*whole.notes, *(note for table in tables for note in table.notes)]
    if len({table.settings.get("placement") for table in tables}) > 1:
        names = listed_up_to(map(whole.table_name, numbers))
        mixed = f"{names} share a call and differ in their use of UVM"
        notes.append(InputNote.OTHER_PLACEMENT.note(tables=mixed))
    ratios = [table.settings.get("cache_ratio", whole.cache_ratio) for table in tables]
    if len(set(ratios)) > 1:  # TorchRec gives their one cache the mean, by the whole tables' rows
        settings["cache_ratio"] = fmean(ratios, [shard.rows for shard in shards])
    is_inference = bool(settings.get("backends"))  # which has no dense module
    if shards[0].is_copy and model.copies_are_dense and not is_inference:
        settings |= DENSE
    if shards[0].sharding in BY_ROWS:
        settings["row_ranges"] = tuple((*shard.row_range, shard.rows) for shard in shards)
        if settings.get("pooling", whole.pooling) == "mean":  # the readers divide the partial sums
            settings["pooling"] = "sum"
    part = whole.part or ModelPart(whole.name)
    call = part_of(
        whole,
        numbers,
        rows=tuple(max(1, end - first) for first, end in (shard.row_range for shard in shards)),
        dim=tuple(shard.width for shard in shards),
        served_ranks=() if served == tuple(range(whole.ranks)) else served,
        shards=tuple(shards),
        notes=tuple(dict.fromkeys(notes)),
        part=replace(part, owner=rank, is_unsharded=False, prediction=model.predictions.get(rank)),
        **settings,
    )
    of_features = (shards[table] for table in call.feature_tables)
    call = replace(
        call,
        table_names=tuple(map(_with_columns, call.table_names, shards)),
        feature_names=tuple(map(_with_columns, call.feature_names, of_features)),
    )
    check_together(call)
    kinds: list[tuple[Workload, list[int] | None]] = [(call, None)]
    if call.job and call.layout == "vbe" and (vbe_steps := tables[0].vbe_steps):
        made_in = set(call.job.made_in())
        if made_in - vbe_steps:
            again = tuple(replace(s, call=dotted(s.call, "fixed")) for s in shards)
            fixed = replace(call, layout="padded", shards=again)
            kinds = [(call, sorted(made_in & vbe_steps)), (fixed, sorted(made_in - vbe_steps))]
    return [made for kind, steps in kinds if (made := in_model(kind, whole.job, steps))]


def _resized(shard: Shard, table: Shard) -> Shard:
    """The same part of a table whose rows or dim a flag has changed."""
    rows = [-(-row * table.rows // shard.rows) for row in shard.row_range]
    columns = [column * table.dim // shard.dim for column in shard.column_range]
    if columns[0] == columns[1]:
        raise UserError(f"--dim: {table.dim} is too few columns for the shards of {table.table}")
    return replace(
        shard,
        rows=table.rows,
        dim=table.dim,
        row_range=(rows[0], rows[1]),
        column_range=(columns[0], columns[1]),
        call=table.call,
    )


def count_sharding(model: Model, name: str, plan: Plan) -> Sharding:
    whole = model.whole
    settings = [
        {"module": table.module, "call": table.call}
        | {
            name: value
            for name, value in table.settings.items()
            if name in KERNEL_FIELDS and value != getattr(whole, name)
        }
        for table in model.tables
    ]
    return Sharding(
        name,
        model.ranks,
        [shards[0].rank for shards in plan],
        list(_loads(model, plan)),
        shard_owners=[[shard.rank for shard in shards] for shards in plan],
        table_names=list(map(whole.table_name, range(whole.tables))),
        shardings=[shards[0].sharding for shards in plan],
        column_shards=list(map(column_shards_of, plan)),
        replicas=list(map(list, model.replicas)),
        copies_are_dense=model.copies_are_dense,
        table_settings=settings if settings.count(settings[0]) < len(settings) else [],
    )


def _loads(model: Model, plan: Plan) -> Iterator[RankLoad]:
    """Each rank's in the typical step. What a rank keeps for itself is not sent."""
    whole = model.whole
    numbers = {(plan[n][0].module, plan[n][0].table): n for n in reversed(range(len(plan)))}
    tables = [replace(table, refusal=None, vbe_steps=frozenset()) for table in model.tables]
    counts = [dict.fromkeys(_COUNTS_OF_A_RANK, 0) for _ in range(model.ranks)]
    held: list[set[int]] = [set() for _ in counts]
    moved_by = [Counter[str]() for _ in counts]  # the bytes of each feature
    for call in calls_of(replace(model, tables=tables), plan):
        assert call.part.owner is not None
        rank, load = call.part.owner, counts[call.part.owner]
        load["features"] += call.features
        for rows, dim, shard in zip(call.rows, call.dim, call.shards, strict=True):
            held[rank].add(numbers[shard.module, shard.table])
            load["table_bytes"] += 0 if shard.call else rows * row_bytes(call, dim)
        matrix, lookups = _typical_counts(call, whole.is_whole_model)
        if call.typical_step != whole.typical_step:  # it is not made in that step
            matrix, lookups = 0 * matrix, 0 * lookups
        bags = matrix.sum(axis=1)
        load["lookups"] += int(lookups.sum())
        for feature, moved in enumerate(forward_bytes(call, bags, lookups).tolist()):
            moved_by[rank][call.feature_name(feature)] += moved
        outputs = matrix.T * lookups // np.maximum(bags, 1) if call.pooling == "none" else matrix.T
        to_ranks = outputs @ call.feature_dims * element_bytes(call.output_dtype)
        for reader, sent in zip(call.served_ranks or count(), to_ranks.tolist(), strict=False):
            if reader != rank:
                load["sent_bytes"] += sent
                counts[reader]["received_bytes"] += sent
    for rank, by_feature in enumerate(moved_by):
        total = by_feature.total()
        heaviest = by_feature.most_common(_NAMED_FEATURES if total else 0)
        shares = {name: round(moved / total, 4) for name, moved in heaviest}
        yield RankLoad(
            rank, sorted(held[rank]), **counts[rank], lookup_bytes=total, heaviest_features=shares
        )
