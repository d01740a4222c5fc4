"""For `explain`: whether VBE pays, against not deduplicating."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from embbench.analysis.break_even import break_even, contest, never_pays
from embbench.analysis.stats.sequential import error_rate_of_each
from embbench.commands.explain.setbacks import Setbacks
from embbench.errors import UserError
from embbench.launch.client import Client
from embbench.notes.results import RunNote
from embbench.report.explanation import Deduplication
from embbench.report.records import Report
from embbench.runner.memory import check_fits
from embbench.runner.progress import Progress
from embbench.runner.readiness import SURVEY_TIMEOUT_S
from embbench.sources.traces.replay import captured_inverse_indices
from embbench.worker.messages import DeduplicationTimes, Job, Service

_FEWEST_PROCESSES = 3
_IMPORTED_BY_BACKWARD = "torch.fx.experimental.symbolic_shapes"  # which takes a second
_ASSUMED = (
    "assumed: a rank's full batch is as large as its largest feature, "
    "and each other feature's bags repeat evenly to fill it"
)


def compare_deduplication(
    client: Client,
    jobs: Sequence[Job],
    report: Report,
    setbacks: Setbacks,
    progress: Progress,
    *,
    seconds: float,
    details: bool,
) -> list[Deduplication]:
    """Beyond a few processes for each job, it goes on only while that fits into `seconds`."""
    timed = {case.id for case in report.cases if case.is_timed}
    pooled = [job for job in jobs if job.workload.pooling != "none"]
    jobs = [job for job in pooled if _has_repeats(job, report)]
    if pooled and not jobs:
        setbacks.notes.append(RunNote.NO_REPEATS.note())
    comparisons: list[Deduplication] = []
    end = time.monotonic() + seconds
    for number, job in enumerate(jobs):
        phases = tuple(phase for phase in ("forward", "step") if job.case_id(phase) in timed)
        if not phases:
            continue
        own_cases = [case_id for case_id in map(job.case_id, job.phases) if case_id in timed]
        job = replace(job, phases=phases if details else phases[-1:])
        name = f"{job.workload.name}/{job.backend}"
        progress.advance("VBE against repeated lookups", name, number / len(jobs))
        where = "against repeated lookups"
        with setbacks.attempt(own_cases, where, RunNote.REPEATS_NOT_TIMED, name=name):
            own_seconds = (end - time.monotonic()) / (len(jobs) - number)
            _check_can_run(client, job, report)
            comparisons += _comparisons(job, _processes(client, job, own_seconds, details))
    return comparisons


def _processes(client: Client, job: Job, seconds: float, details: bool) -> list[DeduplicationTimes]:
    start = time.monotonic()
    if job.settings.device == "cpu" and "step" in job.phases:
        client.preload(_IMPORTED_BY_BACKWARD)
    processes: list[DeduplicationTimes] = []
    for done in range(job.settings.processes):
        if done >= _FEWEST_PROCESSES and (time.monotonic() - start) * (1 + 1 / done) > seconds:
            break
        timeout_s = job.settings.timeout_s
        processes.append(client.call(timeout_s, Service.time_deduplication, job, details))
    return processes


def _has_repeats(job: Job, report: Report) -> bool:
    """Where every feature has a bag for each sample, the two ways make the same lookups."""
    params = report.workloads[job.workload.name].params
    if not params.indices:
        return False
    matrix = np.array(params.batch_size_per_feature_per_rank)
    if (matrix < np.maximum(matrix.max(axis=0), job.workload.planned_batch_size)).any():
        return True
    captured = captured_inverse_indices(job.workload)
    return bool(captured and (captured[1].max(axis=1, initial=-1) + 1 < captured[1].shape[1]).any())


def _check_can_run(client: Client, job: Job, report: Report) -> None:
    workload = job.workload
    # The pass uses both layouts, so it would blame this one for the other's fault.
    for case in report.cases:
        is_used = case.phase == "forward" or case.phase in job.phases
        if case.backend == job.backend and case.status == "failed" and is_used:
            raise UserError(f"{case.id} failed")
    matrix = report.workloads[workload.name].params.batch_size_per_feature_per_rank
    captured = captured_inverse_indices(workload)
    least = captured[1].shape[1] if captured else workload.planned_batch_size
    full_sizes = tuple(max(least, *of_a_rank) for of_a_rank in zip(*matrix, strict=True))
    full = replace(workload, batch_sizes=(full_sizes,) * workload.features, batches=2)
    if job.settings.device == "cpu":  # a GPU refuses an allocation, and harms nothing else
        survey = client.call(SURVEY_TIMEOUT_S, Service.survey_backend, job.target, [full], "cpu")
        check_fits(full, [survey.use(full, "step" in job.phases)], copies=2)


def _comparisons(job: Job, processes: list[DeduplicationTimes]) -> Iterator[Deduplication]:
    lookups, captured_rank = processes[0].lookups, processes[0].captured_rank
    for phase in job.phases:
        samples = {
            way: [process.samples_us[phase][way] for process in processes] for way in lookups
        }
        repeated = samples.pop("repeated")
        error_rate = error_rate_of_each(len(job.phases))
        contests = {way: contest(samples[way], repeated, error_rate) for way in samples}
        # The real duplication comes last, so that it stands where two have the same lookups.
        by_lookups = {lookups[way]: contests[way] for way in sorted(contests)}
        has_extremes = len(contests) > 1
        tie = break_even(by_lookups, lookups["repeated"]) if has_extremes else None
        duplication_at_a_tie, tie_low, tie_high = tie or (None, None, None)
        real = contests["vbe"]
        yield Deduplication(
            job.workload.name,
            job.backend,
            phase,
            real.vbe_us,
            real.repeated_us,
            real.ratio,
            real.low,
            real.high,
            lookups["vbe"],
            lookups["repeated"],
            lookups["repeated"] / lookups["vbe"],
            duplication_at_a_tie,
            is_captured=captured_rank is not None,
            basis=_basis(job, captured_rank, processes[0].ranks),
            break_even_low=tie_low,
            break_even_high=tie_high,
            never_pays=has_extremes and never_pays(by_lookups),
        )


def _basis(job: Job, captured_rank: int | None, ranks: int) -> str:
    if samples := job.workload.planned_batch_size:
        return f"assumed: each feature's bags repeat evenly to fill the plan's batch of {samples:,}"
    if captured_rank is None:
        return _ASSUMED
    if ranks == 1:
        return "the captured inverse_indices"
    return "the owning rank's captured inverse_indices, and assumed to be even on the other ranks"
