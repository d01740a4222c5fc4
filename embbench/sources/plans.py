"""--plan: which rank owns each table, or each of its column shards."""

import os
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming, suggestion
from embbench.notes.inputs import InputNote
from embbench.sources.plan_files import captured_owners, read_owners, was_captured_on_ranks
from embbench.sources.traces.replay import typical_inputs
from embbench.system import host
from embbench.system.privacy import file_name
from embbench.units import first_few, size
from embbench.workload import sharding
from embbench.workload.batches import distinct_matrices
from embbench.workload.sharding import ShardOwners
from embbench.workload.spec import FIELDS, Workload, flag
from embbench.workload.summary import ModelPart, Sharding, TableOrigin
from embbench.workload.values import check_cells, distinct_names

PLANS = ("balanced", "round-robin", "column-wise", "captured")
_FLAG_FOR_ALL = {
    "weighted": "--no-weighted",
    "weight_gradients": "--no-weight-gradients",
    "placement": "--placement device",
}


def plan_sharding(workload: Workload, plan: str | None) -> Sharding:
    """Without a `plan`, tables stay where a planner or a job had them, or else are balanced."""
    if workload.pooling == "none":
        raise UserError(
            "--plan can place only pooled tables, so it cannot be used with --pooling none"
        )
    if plan and plan not in PLANS and not os.path.exists(plan):
        raise UserError(f"--plan: {plan!r} is neither a plan nor a file. {suggestion(plan, PLANS)}")
    if not plan and workload.is_whole_model and not workload.planned_owners:
        raise UserError(
            "real ranks need each table placed table- or column-wise, and these are not; give a "
            "--plan, or replay the planner's log with `embbench run --owner N`"
        )
    if not plan and was_captured_on_ranks(workload):
        plan = "captured"
    if not workload.is_whole_model:
        _check_bags_fit(workload)
    matrix, features = typical_inputs(workload)
    if workload.is_whole_model:
        lookups = np.round(matrix.sum(axis=1) * workload.bag_size).astype(np.int64)
    else:
        lookups = np.array([feature.lengths.sum() for feature in features])
    owners: ShardOwners
    if not plan and workload.planned_owners:
        plan, owners = "planner", workload.planned_owners
    elif plan == "captured":
        owners = captured_owners(workload)
    elif plan == "column-wise":
        owners = sharding.column_wise(workload, matrix, lookups)
    elif plan == "round-robin":
        owners = [[rank] for rank in sharding.round_robin(workload)]
    elif not plan or plan == "balanced":
        plan = "balanced"
        owners = [[rank] for rank in sharding.balanced(workload, matrix, lookups)]
    else:
        with blaming(plan):
            owners = read_owners(Path(plan), workload)
    return sharding.count_sharding(workload, file_name(Path(plan).name), owners, matrix, lookups)


def _check_bags_fit(workload: Workload) -> None:
    """A plan counts each feature's lookups, for which it draws the length of every bag."""
    bags = max(int(matrix.sum(axis=1).max()) for matrix in distinct_matrices(workload))
    needed, available = 8 * bags, host.available_memory()
    if needed > available:
        raise UserError(
            f"planning a feature of {bags:,} bags needs {size(needed)} of memory, "
            f"but {size(available)} is free; use smaller batch sizes"
        )


def owned_parts(workload: Workload, plan: str, owner: int | None) -> list[Workload]:
    """The kernel call of one rank, or of each. A rank whose shards have no bags makes none."""
    if owner is not None and owner >= workload.ranks:
        raise UserError(f"--owner: there is no rank {owner} in a world of {workload.ranks}")
    if workload.redraw:
        raise UserError(
            "--redraw cannot be used with --plan, which splits one matrix of batch sizes over "
            "the ranks; pass --no-redraw"
        )
    shards = sharding.split_columns(workload, plan_sharding(workload, plan).shard_owners)
    parts = []
    for rank, features in enumerate(sharding.features_by_owner(shards.workload, shards.owners)):
        if not features or owner not in (None, rank):
            continue
        held = sharding.part_of(shards.workload, features)
        own, tables = held.workload, [shards.tables[shard] for shard in held.tables]
        if np.any(own.batch_sizes):
            name = f"{workload.name}.rank{rank}" if owner is None else workload.name
            origins = (TableOrigin(workload.table_name(t), "", workload.dim[t]) for t in tables)
            part = ModelPart(workload.name, rank, origins=tuple(origins))
            parts.append(replace(own, name=name, notes=workload.notes, part=part))
    return parts


def joined_modules(modules: list[Workload]) -> Workload:
    """A model's modules as one workload."""
    if sequences := [name for own in modules if own.pooling == "none" for name in own.table_names]:
        raise UserError(
            f"a plan moves only pooled tables, not the sequences of {first_few(sequences)}. "
            "`embbench run` with --owner N and no --plan times a rank as the planner placed it. "
            "To place only the other tables, delete the sequence tables' lines in a copy of the log"
        )
    check_cells(sum(module.features for module in modules), modules[0].ranks)
    _check_settings_agree(modules)
    first_tables = accumulate((module.tables for module in modules), initial=0)
    feature_tables = [
        first + table
        for module, first in zip(modules, first_tables, strict=False)
        for table in module.feature_tables
    ]

    def joined(name: str) -> Any:
        return tuple(item for module in modules for item in getattr(module, name))

    notes = (*dict.fromkeys(joined("notes")), InputNote.MODULES_JOINED.note())
    lists = {name: joined(name) for name, info in FIELDS.items() if info.per}
    return replace(
        modules[0],
        **lists,
        name=modules[0].part.model if modules[0].part else modules[0].name,
        features=len(feature_tables),
        batch_sizes=joined("batch_sizes"),
        feature_tables=tuple(feature_tables),
        table_names=tuple(distinct_names(joined("table_names"))),
        feature_names=tuple(distinct_names(joined("feature_names"))),
        layout="vbe" if any(module.layout == "vbe" for module in modules) else "padded",
        notes=notes,
        planned_owners=joined("planned_owners")
        if all(module.planned_owners for module in modules)
        else (),
    )


def _check_settings_agree(modules: list[Workload]) -> None:
    """The optimizer is not compared: it differs only for dense tables, which carry a note."""
    for name, remedy in _FLAG_FOR_ALL.items():
        for module in modules[1:]:
            if getattr(module, name) != getattr(modules[0], name):
                raise UserError(
                    f"--plan runs all modules as one kernel call, but {modules[0].name} and "
                    f"{module.name} differ in {flag(name)}; {remedy} makes them alike"
                )
