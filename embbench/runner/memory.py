"""Refuses a workload that cannot fit, before anything is allocated."""

from collections.abc import Mapping, Sequence

from embbench.errors import UserError
from embbench.system import host
from embbench.units import size
from embbench.worker.messages import BackendSurvey
from embbench.worker.phases import trains
from embbench.workload.footprint import (
    Need,
    Use,
    cpu_need,
    drawing_need,
    footprint,
    gpu_need,
    host_need,
)
from embbench.workload.spec import MAX_INDICES, Workload

# A GPU's free memory is read beside one worker. Each further worker has a CUDA context of its own,
# of up to 600 MB, and its clock's buffers, which are 650 MB on a card with 128 MB of L2.
_FURTHER_GPU_WORKER_BYTES = 1_250_000_000
_CPU_WORKER_BYTES = 200_000_000  # the pages that it copies from the server, and a cache flush


def uses_of(
    workload: Workload, phases: Sequence[str], surveys: Mapping[str, BackendSurvey]
) -> list[Use]:
    """A case that its backend declines takes no memory."""
    uses = []
    for survey in surveys.values():
        accepted = [phase for phase in phases if not survey.declined.get((workload.name, phase))]
        if accepted:
            uses.append(survey.use(workload, trains(accepted)))
    return uses


def check_fits(
    workload: Workload, uses: Sequence[Use], *, gpu_free_bytes: int | None = None, copies: int = 1
) -> None:
    """Backends run one after another, each in `copies` workers at once."""
    _check_indices(workload)
    kind, need_on_host = "memory", cpu_need
    if gpu_free_bytes is not None:
        needs = [gpu_need(workload, use).times(copies) for use in uses]
        further_bytes = (copies - 1) * _FURTHER_GPU_WORKER_BYTES
        on_gpu = [Need(need.table_bytes, need.batch_bytes + further_bytes) for need in needs]
        _check(workload, on_gpu, gpu_free_bytes, "GPU memory")
        kind, need_on_host = "host memory", host_need
    on_host = [need_on_host(workload, use).times(copies) for use in uses]
    _check(workload, [*on_host, drawing_need(workload)], host.available_memory(), kind)


def copies_that_fit(workload: Workload, use: Use) -> int:
    """How many CPU workers could hold the workload at once, in a quarter of the free memory."""
    each_bytes = cpu_need(workload, use).total_bytes + _CPU_WORKER_BYTES
    return int(host.available_memory() / 4 / each_bytes)


def check_params_fit(workload: Workload) -> None:
    _check_indices(workload)
    need = Need(0, footprint(workload).largest_feature_bytes)
    _check(workload, [need], host.available_memory(), "memory")


def _check_indices(workload: Workload) -> None:
    if (indices := sum(footprint(workload).lookups)) > MAX_INDICES:
        raise UserError(
            f"a batch of workload {workload.name} has {indices:,} indices, above the limit of "
            f"{MAX_INDICES:,}.{_advice_on_plans(workload)}"
        )


def _advice_on_plans(workload: Workload) -> str:
    part = workload.part
    if workload.is_whole_model:
        return " --owner N replays what one rank holds, and --batch-size scales it down"
    return " --batch-size scales a plan down" if part and part.prediction else ""


def _check(workload: Workload, needs: Sequence[Need], available: int, kind: str) -> None:
    most = max(needs, key=lambda need: need.total_bytes, default=Need())
    if most.total_bytes <= available:
        return
    caps = [
        _row_cap(workload, need.table_bytes, available * 0.8 - need.batch_bytes)
        for need in needs
        if need.total_bytes > available
    ]
    advice = "--max-rows cannot fix this: use smaller batch or bag sizes"
    if all(caps):
        advice = f"Try --max-rows {min(filter(None, caps))}"
    if on_plans := _advice_on_plans(workload):
        advice += f".{on_plans}"
    raise UserError(
        f"workload {workload.name} needs {size(most.total_bytes)} of {kind} "
        f"({size(most.table_bytes)} for tables and optimizer state, {size(most.batch_bytes)} for "
        f"batches, outputs and scratch), but {size(available)} is free. {advice}"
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
