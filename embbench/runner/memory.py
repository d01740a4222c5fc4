"""Refuses a workload that cannot fit, before anything is allocated."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from embbench.errors import UserError
from embbench.system import host
from embbench.units import size
from embbench.workload.byte_counts import Footprint, Need
from embbench.workload.spec import MAX_INDICES, Workload

# A GPU's free memory is read beside one worker. Each further worker has a CUDA context too, of up
# to 600 MB, and its clock's buffers, which are 650 MB on a card with 128 MB of L2.
_FURTHER_GPU_WORKER_BYTES = 1_250_000_000
_CPU_WORKER_BYTES = 200_000_000  # the pages that it copies from the server, and a cache flush


def check_fits(
    workload: Workload, needs: Sequence[Need], gpu_free_bytes: int | None = None, copies: int = 1
) -> None:
    """`needs` are those of its cases, which run one after another, in `copies` workers at once."""
    drawn = Need(batch_bytes=_checked_footprint(workload).drawn_bytes)
    every = map(astuple, [drawn, *needs])
    tables, batches, managed = (copies * max(each) for each in zip(*every, strict=True))
    kind = "memory"
    if gpu_free_bytes is not None:
        batches += (copies - 1) * _FURTHER_GPU_WORKER_BYTES
        _check(workload, tables, batches if needs else 0, gpu_free_bytes, "GPU memory")
        kind, tables, batches = "host memory", managed, copies * drawn.batch_bytes
    _check(workload, tables, batches, host.available_memory(), kind)


def check_params_fit(workload: Workload) -> None:
    """The params reporter holds one feature at a time: three int64 for each bag, and a byte for
    each row, unless sorting the indices is cheaper.
    """
    sizes = _checked_footprint(workload)
    feature_bytes = 24 * sizes.most_bags + min(max(workload.rows), 64 * sizes.lookups.max())
    _check(workload, 0, feature_bytes, host.available_memory(), "memory")


def copies_that_fit(needs: Sequence[Need]) -> int:
    """How many CPU workers could run these cases at once, in a quarter of the free memory."""
    each_bytes = max(need.table_bytes + need.batch_bytes for need in needs) + _CPU_WORKER_BYTES
    return int(host.available_memory() / 4 / each_bytes)


def _checked_footprint(workload: Workload) -> Footprint:
    sizes = Footprint(workload)
    if (indices := max(sizes.lookups.sum(axis=1))) > MAX_INDICES:
        raise UserError(
            f"a batch of workload {workload.name} has {indices:,.0f} indices, above the limit of "
            f"{MAX_INDICES:,}.{_advice_on_plans(workload)}"
        )
    return sizes


def _advice_on_plans(workload: Workload) -> str:
    part = workload.part
    if workload.is_whole_model:
        return " --owner N replays what one rank holds, and --batch-size scales it down"
    return " --batch-size scales a plan down" if part and part.prediction else ""


def _check(workload: Workload, tables: float, batches: float, free: int, kind: str) -> None:
    if tables + batches <= free:
        return
    advice = "--max-rows cannot fix this: use smaller batch or bag sizes"
    if (budget := free * 0.8 - batches) > 0 and (cap := _row_cap(workload, budget / tables)):
        advice = f"Try --max-rows {cap}"
    if on_plans := _advice_on_plans(workload):
        advice += f".{on_plans}"
    raise UserError(
        f"workload {workload.name} needs {size(tables + batches)} of {kind} "
        f"({size(tables)} for tables and optimizer state, {size(batches)} for "
        f"batches, outputs and scratch), but {size(free)} is free. {advice}"
    )


def _row_cap(workload: Workload, share: float) -> int | None:
    """The largest round number of rows at which the tables shrink to that share."""
    rows, dims = np.array(workload.rows, float), workload.dim
    caps = (digit * 10**power for power in range(12, -1, -1) for digit in (5, 2, 1))
    return next((cap for cap in caps if rows.clip(max=cap) @ dims <= share * rows @ dims), None)
