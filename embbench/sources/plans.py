"""--plan: which rank owns each table."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming, brief, suggestion
from embbench.sources.documents import read_document
from embbench.sources.replay import first_batch
from embbench.workload import sharding
from embbench.workload.spec import Workload
from embbench.workload.summary import Sharding
from embbench.workload.values import whole

PLANS = ("balanced", "round-robin")


def plan_sharding(workload: Workload, plan: str) -> Sharding:
    if workload.pooling == "none":
        raise UserError("--plan exchanges pooled bags, and --pooling none has none")
    if plan not in PLANS and not os.path.exists(plan):
        raise UserError(f"--plan: {plan!r} is neither a plan nor a file. {suggestion(plan, PLANS)}")
    matrices, features = first_batch(workload)
    lookups = np.array([feature.lengths.sum() for feature in features])
    if plan == "balanced":
        owners = sharding.balanced(workload, matrices[0], lookups)
    elif plan == "round-robin":
        owners = sharding.round_robin(workload)
    else:
        with blaming(plan):
            owners = _owners(read_document(Path(plan)), workload)
    return sharding.count_sharding(workload, Path(plan).name, owners, matrices[0], lookups)


def _owners(document: Any, workload: Workload) -> list[int]:
    """A rank for each table: a list, or by table name or number; bare, or under `owners`."""
    found = document.get("owners", document) if isinstance(document, dict) else document
    names = list(workload.table_names or map(str, range(workload.tables)))
    if isinstance(found, list) and len(found) != len(names):
        raise UserError(f"it places {len(found)} tables, but the workload has {len(names)}")
    if not isinstance(found, list | dict):
        raise UserError(f"{brief(found)} is not a list of ranks, nor a rank for each table's name")
    by_name = dict(zip(names, found, strict=True)) if isinstance(found, list) else found
    for name in by_name.keys() - set(names):
        raise UserError(f"there is no table {name!r}. {suggestion(name, names)}")
    owners = []
    for name in names:
        with blaming(f"table {name}"):
            if name not in by_name:
                raise UserError("it has no rank")
            owners.append(whole()(by_name[name]))
            if owners[-1] >= workload.ranks:
                raise UserError(f"there is no rank {owners[-1]} in a world of {workload.ranks}")
    return owners
