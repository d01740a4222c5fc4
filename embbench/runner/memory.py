"""Refuses a workload that cannot fit, before anything is allocated."""

from embbench.errors import UserError
from embbench.system import host
from embbench.units import size
from embbench.workload.footprint import footprint
from embbench.workload.spec import Workload


def check_fits(
    workload: Workload, *, trains: bool, gpu_free_bytes: int | None = None, copies: int = 1
) -> None:
    need = footprint(workload)
    tables = copies * (need.table_bytes + need.state_bytes * trains)
    batches = copies * (need.batch_bytes + need.output_bytes)
    if gpu_free_bytes is None:
        _check(workload, tables, batches, host.available_memory(), "memory")
    else:
        share_on_gpu = {"device": 1, "uvm": 0, "uvm-cached": workload.cache_ratio}[
            workload.placement
        ]
        # FBGEMM's cache keeps a map of all rows and two words for each slot, and builds that map on
        # the host.
        mapped_rows = copies * sum(workload.rows) * (workload.placement == "uvm-cached")
        _check(
            workload,
            round(tables * share_on_gpu + mapped_rows * (4 + 16 * share_on_gpu)),
            batches,
            gpu_free_bytes,
            "GPU memory",
        )
        _check(
            workload,
            tables * (workload.placement != "device") + 16 * mapped_rows,
            copies * need.batch_bytes,
            host.available_memory(),
            "host memory",
        )


def check_params_fit(workload: Workload) -> None:
    _check(
        workload, 0, footprint(workload).largest_feature_bytes, host.available_memory(), "memory"
    )


def _check(
    workload: Workload, table_bytes: int, batch_bytes: int, available: int, kind: str
) -> None:
    if table_bytes + batch_bytes <= available:
        return
    cap = _row_cap(workload, table_bytes, available * 0.8 - batch_bytes)
    advice = (
        f"Try --max-rows {cap}"
        if cap
        else "--max-rows cannot mend this: use smaller batch or bag sizes"
    )
    raise UserError(
        f"workload {workload.name} needs {size(table_bytes + batch_bytes)} of {kind} "
        f"({size(table_bytes)} for tables "
        f"and optimizer state, {size(batch_bytes)} for batches), but {size(available)} is "
        f"free. {advice}"
    )


def _row_cap(workload: Workload, table_bytes: int, budget: float) -> int | None:
    """The largest round number of rows at which the tables fit."""

    def elements(cap: int) -> int:
        return sum(
            min(rows, cap) * dim for rows, dim in zip(workload.rows, workload.dim, strict=True)
        )

    whole = elements(max(workload.rows))
    caps = (digit * 10**power for power in range(12, -1, -1) for digit in (5, 2, 1))
    return next((cap for cap in caps if table_bytes * elements(cap) / whole <= budget), None)
