"""A plan's kernel calls as workloads: those of one rank, or each module's tables whole."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.entries import Reader, Source, WorkloadEntry, lacking_note
from embbench.sources.planner.open_facts import check_settled, settled
from embbench.sources.planner.statistics import PlannedTable, Statistics, is_statistics, parse
from embbench.workload.batches import split_evenly
from embbench.workload.build import Fields, parse_fields
from embbench.workload.spec import DRAW_FIELDS, flag
from embbench.workload.summary import ModelPart, Prediction, TableOrigin
from embbench.workload.values import check_cells, distinct_names

_APPLIED_FLAGS = ("owner", "batch_size", "name", "pooling", "weighted", "weight_gradients")
_SHAPE_FLAGS = ("dim", "bag_size")  # which may settle a fact of the plan, or else change it
_SCALING = ("dim", "rows", "bag_size", "layout")
_ASSUMED = {
    "zipf": "uniform indices",
    "bag_std": "bags of even size",
    "pooling": "sum pooling",
}


@dataclass(frozen=True)
class _Shard:
    table: PlannedTable
    rows: int
    dim: int
    world_size: int

    @property
    def source_ranks(self) -> int:
        """How many ranks send it their samples. In inference, one process feeds all devices."""
        return 1 if self.table.is_quantised else self.world_size

    @property
    def call(self) -> tuple[object, ...]:
        """A key that is equal for the shards that TorchRec looks up in one kernel call."""
        table = self.table
        sequence_dim = None if table.is_pooled else self.dim
        return table.module, table.kernel.partition("_uvm")[0], table.is_weighted, sequence_dim


def _takes(source: Source) -> bool:
    return not source.is_document and is_statistics(source.text)


def _read(source: Source, flags: Fields) -> list[WorkloadEntry]:
    plan, settling = settled(parse(source.text), flags)
    changes = {name: value for name, value in flags.items() if name not in settling}
    scale = _batch_scale(plan, changes)
    owner = changes.get("owner")
    if owner is not None and owner >= plan.world_size:
        raise UserError(f"--owner: there is no rank {owner} in a world of {plan.world_size}")
    calls: dict[tuple[object, ...], list[_Shard]] = defaultdict(list)
    for table in plan.tables:
        if owner is None:
            whole = _Shard(table, table.rows, table.dim, plan.world_size)
            calls[whole.call].append(whole)
        else:
            for shard in _owned_shards(table, owner, plan.world_size):
                calls[*shard.call, table.kind].append(shard)

    for shards in calls.values():
        check_settled((shard.table for shard in shards), plan, flags)
        check_cells(sum(shard.table.features for shard in shards), shards[0].source_ranks)
    vbe_modules = _vbe_modules(plan, scale)
    with_bags = [
        shards for shards in calls.values() if any(sum(scale.bags_of(shard)) for shard in shards)
    ]
    names = distinct_names([_name(shards[0].table, owner, changes) for shards in with_bags])
    part = ModelPart(
        changes.get("name", source.model_name),
        owner,
        len(with_bags),
        None if owner is None else _prediction(plan, owner),
        _is_scaled(plan, with_bags, changes),
        is_unsharded=owner is None,
        batch_size=round(scale.wanted) if _has_smaller_batches(plan, scale) else None,
    )
    return [
        WorkloadEntry(
            _fields(name, shards, scale, shards[0].table.module in vbe_modules)
            | _pooling(shards[0].table, changes)
            | _weighting(shards[0].table, plan, changes)
            | {field: changes[field] for field in _SHAPE_FLAGS if field in changes},
            backends=(INFERENCE_BACKEND,) if shards[0].table.is_quantised else (),
            phases=("forward",) if shards[0].table.is_quantised else (),
            notes=(
                *plan.notes,
                *lacking_note("planner statistics", _assumed(shards, plan), flags),
                *_notes(shards, plan, changes),
            ),
            part=part if owner is None else replace(part, origins=_origins(shards, plan)),
            planned_owners=_planned_owners(shards) if owner is None else (),
        )
        for name, shards in zip(names, with_bags, strict=True)
    ]


@dataclass(frozen=True)
class _BatchScale:
    """--batch-size replaces the model's batch size, and a feature's own changes in proportion."""

    planned: float
    wanted: float

    def bags_of(self, shard: _Shard) -> list[int]:
        """Each feature's bags, summed over all the ranks that the shard serves."""
        table = shard.table
        factor = self.wanted / self.planned * table.bags_per_sample * shard.source_ranks
        sizes = table.batch_sizes or (self.planned,) * table.features
        return [round(size * factor) for size in sizes]


def _batch_scale(plan: Statistics, changes: Fields) -> _BatchScale:
    for name in ("batch_sizes", *DRAW_FIELDS):
        if name in changes and name != "batch_size":
            raise UserError(f"{flag(name)} cannot change a plan; --batch-size N scales it")
    wanted, *others = changes.get("batch_size", (plan.batch_size,))
    if wanted is None:
        raise UserError('it has no line "Batch Size:", so it may be cut off; --batch-size gives it')
    if others or not wanted:
        raise UserError("--batch-size takes one value above 0 here: a rank's batch size")
    return _BatchScale(plan.batch_size or wanted, wanted)


def _owned_shards(table: PlannedTable, owner: int, world_size: int) -> Iterator[_Shard]:
    dim = table.dim // table.column_shards
    row_shards = 1 if table.kind == "DP" else len(table.ranks) // table.column_shards
    block = math.ceil(table.rows / row_shards)  # so the last shards are shorter, or empty
    if owner in table.ranks:
        # A host's ranks take the blocks in order, once for each column shard that it holds.
        place = sorted(set(table.ranks)).index(owner) % row_shards
        if (rows := min(block, table.rows - block * place)) > 0:
            shard = _Shard(table, rows, dim, 1 if table.kind == "DP" else world_size)
            yield from [shard] * table.ranks.count(owner)


def _has_smaller_batches(plan: Statistics, scale: _BatchScale) -> bool:
    return any(size < scale.planned for table in plan.tables for size in table.batch_sizes)


def _vbe_modules(plan: Statistics, scale: _BatchScale) -> set[str]:
    """Those whose features differ in their number of bags."""
    bags: dict[str, set[int]] = defaultdict(set)
    for table in plan.tables:
        if table.is_pooled:
            whole = _Shard(table, table.rows, table.dim, plan.world_size)
            bags[table.module].update(scale.bags_of(whole))
    return {module for module, counts in bags.items() if len(counts) > 1}


def _name(table: PlannedTable, owner: int | None, changes: Fields) -> str:
    module = table.module.rpartition(".")[2] or "tables"
    parts = [changes.get("name"), module, None if owner is None else table.kind.lower()]
    return ".".join(filter(None, parts))


def _fields(name: str, shards: list[_Shard], scale: _BatchScale, is_vbe: bool) -> Fields:
    first = shards[0].table
    table_names = distinct_names([shard.table.name for shard in shards])
    of_feature = [
        number for number, shard in enumerate(shards) for _ in range(shard.table.features)
    ]
    # A shard of rows gets every bag, with only the ids that fall into it.
    bag_sizes = [
        size * shard.rows / shard.table.rows for shard in shards for size in shard.table.bag_sizes
    ]
    bags = np.array([count for shard in shards for count in scale.bags_of(shard)])
    return parse_fields(
        {
            "name": name,
            "batch_sizes": split_evenly(bags, shards[0].source_ranks),
            "rows": [shard.rows for shard in shards],
            "dim": [shard.dim for shard in shards],
            "feature_tables": of_feature,
            "table_names": table_names,
            "feature_names": distinct_names([table_names[table] for table in of_feature]),
            "bag_size": bag_sizes,
            "layout": "vbe" if is_vbe and first.is_pooled else "padded",
            "optimizer": "sgd" if first.kernel == "dense" else None,
            "placement": "uvm" if _is_all_in_uvm(shards) else None,
        }
    )


def _is_all_in_uvm(shards: list[_Shard]) -> bool:
    return all(shard.table.kernel in ("fused_uvm", "quant_uvm") for shard in shards)


def _pooling(table: PlannedTable, changes: Fields) -> Fields:
    """--pooling is for the pooled tables. A sequence table stays one."""
    return {"pooling": changes.get("pooling", "sum") if table.is_pooled else "none"}


def _weighting(table: PlannedTable, plan: Statistics, changes: Fields) -> Fields:
    """--weighted is for the feature-processed tables, or where there are none, all pooled ones."""
    # The planner calls these unweighted, but their processor makes weights and learns them.
    is_weighted = changes.get("weighted", table.is_weighted or table.has_processor)
    if is_weighted and any(table.has_processor for table in plan.tables):
        is_weighted = table.is_weighted or table.has_processor
    is_weighted = is_weighted and table.is_pooled
    is_learnt = table.has_processor and not table.is_quantised
    return {
        "weighted": is_weighted,
        "weight_gradients": is_weighted and changes.get("weight_gradients", is_learnt),
    }


def _origins(shards: list[_Shard], plan: Statistics) -> tuple[TableOrigin, ...]:
    origins = []
    for shard in shards:
        table, is_copy = shard.table, shard.table.kind == "DP"
        share = 1 / plan.world_size if is_copy else shard.rows / table.rows
        origins.append(TableOrigin(table.name, table.module, table.dim, share, is_copy))
    return tuple(origins)


def _planned_owners(shards: list[_Shard]) -> tuple[tuple[int, ...], ...]:
    if shards[0].table.is_quantised or not all(shard.table.has_whole_rows for shard in shards):
        return ()
    return tuple(shard.table.ranks for shard in shards)


def _prediction(plan: Statistics, owner: int) -> Prediction | None:
    """The planner's predicted time for the rank, or else the rank's share of each table's."""
    if owner in plan.predictions:
        return plan.predictions[owner]
    shares = [
        np.array(astuple(table.prediction), dtype=float)
        * table.ranks.count(owner)
        / len(table.ranks)
        for table in plan.tables
        if table.prediction
    ]
    if not shares:
        return None
    total_us, *compute_us = np.sum(shares, axis=0).tolist()
    return Prediction(total_us, *(time for time in compute_us if not math.isnan(time)))


def _is_scaled(plan: Statistics, calls: list[list[_Shard]], changes: Fields) -> bool:
    most_rows = max((shard.rows for shards in calls for shard in shards), default=0)
    return (
        changes.get("batch_size", (plan.batch_size,)) != (plan.batch_size,)
        or changes.get("max_rows", most_rows) < most_rows
        or any(name in changes for name in _SCALING)
    )


def _assumed(shards: list[_Shard], plan: Statistics) -> dict[str, str]:
    tables, assumed = [shard.table for shard in shards], dict(_ASSUMED)
    if any(table.features > 1 for table in tables):
        assumed["bag_size"] = "a table's mean pooling factor for each of its features"
    elif all(table.bag_sizes == (1,) for table in tables):
        assumed["bag_size"] = (
            "one feature for each table and one id in each bag, which are the planner's defaults"
        )
    if not tables[0].is_quantised:
        assumed |= {"weights_dtype": "fp32 rows", "optimizer": "rowwise Adagrad"}
    elif plan.batch_size == 1:
        assumed["batch_size"] = "a batch of one, which shard_quant_model always plans for"
    return assumed


def _notes(shards: list[_Shard], plan: Statistics, changes: Fields) -> Iterator[Note]:
    tables = [shard.table for shard in shards]
    if "owner" not in changes:
        yield InputNote.UNSHARDED.note()
    if _is_scaled(plan, [shards], changes):
        yield InputNote.PLAN_SCALED.note()
    if not all(table.has_whole_rows or table.kind == "DP" for table in tables):
        yield InputNote.EVEN_ROW_SHARDS.note()
    for kernel in sorted({table.kernel for table in tables} - {"fused"}):
        planned = f"Tables are planned as {kernel}"
        if kernel == "dense":
            yield InputNote.DENSE_MODULE.note()
        elif kernel.startswith("quant"):
            yield InputNote.OTHER_DTYPE.note(tables=planned)
        if kernel not in ("dense", "quant") and not _is_all_in_uvm(shards):
            yield InputNote.OTHER_PLACEMENT.note(tables=planned)


READER = Reader(_takes, _read, _APPLIED_FLAGS + _SHAPE_FLAGS)
