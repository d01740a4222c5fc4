"""A planner's tables as a model, with the shards that it chose.

Some facts are so open that a guess could change the time severalfold. A flag gives each of those
for the plan's tables, in the order in which the log lists them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError, blaming
from embbench.lists import first_few
from embbench.notes import InputNote, Note
from embbench.sources.entries import Reader, Source, WorkloadEntry, lacking_note
from embbench.sources.planner.statistics import (
    KERNEL_ENDINGS,
    PlannedTable,
    Statistics,
    is_statistics,
    parse,
)
from embbench.units import counted
from embbench.workload import model
from embbench.workload.build import parse_fields
from embbench.workload.spec import DENSE, DRAW_FIELDS, Fields, Workload, flag
from embbench.workload.steps import split_evenly
from embbench.workload.summary import ModelPart
from embbench.workload.values import check_cells, distinct_names

_SETTLED = frozenset({"name", "batch_size", "batch_scale", "weighted", "weight_gradients"})
_PLACEMENTS = {ending[1:]: name for name, ending in KERNEL_ENDINGS.items()}
_SCALING = ("dim", "rows", "bag_size", "layout")

# However a table's ids are shared among its features, its lookups lie between those that its
# smallest and its largest batch would make alone. Up to this ratio, an even share is taken.
_MOST_UNEVEN_BATCHES = 2


def _parsed(source: Source) -> Statistics:
    return parse(source.text)


def _read(source: Source, flags: Fields) -> list[WorkloadEntry]:
    plan, settling = _settled(source.once(_parsed), flags)
    tables, name = plan.tables, flags.get("name", source.model_name)
    planned, wanted = _batch_sizes(plan, flags)
    # In inference, one process feeds all the devices.
    ranks = 1 if all(table.is_quantised for table in tables) else plan.world_size
    check_cells(sum(table.features for table in tables), ranks)
    bags = [
        [
            round(size * wanted / planned * table.bags_per_sample * ranks)
            for size in table.batch_sizes or [planned] * table.features
        ]
        for table in tables
    ]
    names = distinct_names(table.name for table in tables)
    of_feature = [number for number, table in enumerate(tables) for _ in range(table.features)]
    fields = {
        "name": name,
        "batch_sizes": split_evenly(np.concatenate(bags), ranks),
        "rows": [table.rows for table in tables],
        "dim": [table.dim for table in tables],
        "feature_tables": of_feature,
        "table_names": names,
        "feature_names": distinct_names(names[table] for table in of_feature),
        "bag_size": [size for table in tables for size in table.bag_sizes],
    }
    is_scaled = (
        wanted != plan.batch_size
        or flags.get("max_rows", math.inf) < max(table.rows for table in tables)
        or any(name in flags and name not in settling for name in _SCALING)
    )
    has_other_batches = any(
        set(table.batch_sizes) - {planned} or table.bags_per_sample != 1 for table in tables
    )
    part = ModelPart(
        name,
        is_scaled=is_scaled,
        is_unsharded=True,
        batch_size=round(wanted) if has_other_batches else None,
    )
    notes = [*plan.notes, *_lacking(plan, flags)]
    notes += [InputNote.PLAN_SCALED.note()] if is_scaled else []
    whole = model.Model(
        Workload(table_names=names),
        list(_tables(plan, bags, flags)),
        [range(plan.world_size)],
        plan.predictions,
        plan.missing,
    )

    settled = _SETTLED | settling
    return [
        WorkloadEntry(
            parse_fields(fields), notes=tuple(notes), part=part, settled=settled, model=whole
        )
    ]


def _batch_sizes(plan: Statistics, flags: Fields) -> tuple[float, float]:
    """A rank's, as planned and as wanted. A feature's own changes in proportion."""
    for name in ("batch_sizes", *DRAW_FIELDS):
        if name in flags and name != "batch_size":
            raise UserError(f"{flag(name)} cannot change a plan; --batch-size N scales it")
    wanted, *others = flags.get("batch_size", (plan.batch_size,))
    if wanted is None:
        raise UserError('it has no line "Batch Size:", so it may be cut off; --batch-size gives it')
    if others or not wanted:
        raise UserError("--batch-size takes one value above 0 here: a rank's batch size")
    return plan.batch_size or wanted, wanted * flags.get("batch_scale", 1)


def _tables(plan: Statistics, bags: list[list[int]], flags: Fields) -> Iterator[model.Table]:
    by_module: dict[str, set[int]] = defaultdict(set)
    for table, counts in zip(plan.tables, bags, strict=True):
        by_module[table.module].update(counts if table.is_pooled else ())
    has_processors = any(table.has_processor for table in plan.tables)
    for table in plan.tables:
        # The planner calls feature-processed tables unweighted, but their processor makes weights.
        is_weighted = table.is_weighted or table.has_processor
        # --weighted is for those, or where there are none, for all pooled tables.
        is_weighted = flags.get("weighted", is_weighted) and (is_weighted or not has_processors)
        placement = _PLACEMENTS.get(table.kernel.partition("_")[2])
        settings = {
            "layout": "vbe" if len(by_module[table.module]) > 1 else "padded",
            "pooling": "sum" if table.is_pooled else "none",
            "weighted": is_weighted,
            # TorchRec passes FBGEMM no mask, so training always computes them.
            "weight_gradients": is_weighted
            and flags.get("weight_gradients", not table.is_quantised),
            "placement": placement or Workload.placement,
        }
        planned, notes = f"The planner's kernel is {table.kernel}", list[Note]()
        if placement is None:
            notes.append(InputNote.OTHER_PLACEMENT.note(tables=planned))
        if placement == "uvm-cached" and table.cache_ratio:
            settings["cache_ratio"] = table.cache_ratio
        if table.is_quantised:
            settings |= {"backends": (INFERENCE_BACKEND,), "phases": ("forward",)}
            notes.append(InputNote.OTHER_DTYPE.note(tables=planned))
        if table.kernel == "dense" and table.sharding != model.DATA_PARALLEL:
            settings |= DENSE
        whole = model.whole_table(table.name, table.module, table.rows, table.dim)
        with blaming(f"table {table.name}"):
            shards = model.split(whole, table.sharding, table.ranks, table.column_shards)
        refusal = _why_open(table, plan, flags)
        yield model.Table(table.module, settings, tuple(notes), tuple(shards), refusal=refusal)


def _lacking(plan: Statistics, flags: Fields) -> tuple[Note, ...]:
    tables, defaults, assumed = plan.tables, ["zipf", "bag_std", "pooling"], {}
    if any(table.features > 1 for table in tables):
        assumed["bag_size"] = "a table's mean pooling factor for each of its features"
    elif all(table.bag_sizes == (1,) for table in tables):
        assumed["bag_size"] = (
            "one feature for each table and one id in each bag, which are the planner's defaults"
        )
    if not tables[0].is_quantised:
        defaults += ["weights_dtype", "optimizer"]
    elif plan.batch_size == 1:
        assumed["batch_size"] = "a batch of one, which shard_quant_model always plans for"
    return lacking_note("planner statistics", flags, *defaults, **assumed)


def _why_open(table: PlannedTable, plan: Statistics, flags: Fields) -> str | None:
    if table.is_quantised and "dim" not in flags:
        names = [other.name for other in plan.tables if other.is_quantised]
        return (
            f"table {table.name} is quantised, so its Emb Dim of {table.dim} may count a row's "
            "bytes, with its scale, bias and padding. Pass --dim with the real dim: one value, "
            f"or one for each quantised table ({first_few(names)})"
        )
    if _has_open_bags(table) and "bag_size" not in flags:
        open_tables = list(filter(_has_open_bags, plan.tables))
        features = sum(other.features for other in open_tables)
        return (
            f"the features of table {table.name} have batch sizes from "
            f"{min(table.batch_sizes):,} to {max(table.batch_sizes):,}, and the planner logs "
            "only the sum of their pooling factors, so their lookups are unknown. Pass "
            f"--bag-size with the pooling factors of the {features:,} features of "
            f"{first_few([other.name for other in open_tables])}"
        )
    return None


def _settled(plan: Statistics, flags: Fields) -> tuple[Statistics, set[str]]:
    """The plan with what the flags say of its open facts, and the fields that said it."""
    tables, used = list(plan.tables), set()
    quantised = [n for n, table in enumerate(tables) if table.is_quantised]
    if quantised and (dims := flags.get("dim")):
        if len(dims) not in (1, len(quantised)):
            count = counted(len(quantised), "quantised table")
            raise UserError(f"--dim has {len(dims)} values, but the plan has {count}")
        for n, dim in zip(quantised, cycle(dims)):
            tables[n] = replace(tables[n], dim=dim)
        used.add("dim")
    sizes = flags.get("bag_size", ())
    with_open_bags = [n for n, table in enumerate(tables) if _has_open_bags(table)]
    # There may be a size for each feature of those tables, or of all.
    for numbers in (with_open_bags, range(len(tables))):
        if with_open_bags and len(sizes) == sum(tables[n].features for n in numbers):
            given = iter(sizes)
            for n in numbers:
                tables[n] = replace(tables[n], bag_sizes=tuple(islice(given, tables[n].features)))
            used.add("bag_size")
    return replace(plan, tables=tables), used


def _has_open_bags(table: PlannedTable) -> bool:
    sizes = table.batch_sizes or (0,)
    return any(table.bag_sizes) and max(sizes) > _MOST_UNEVEN_BATCHES * min(sizes)


READER = Reader(lambda source: not source.is_document and is_statistics(source.text), _read)
