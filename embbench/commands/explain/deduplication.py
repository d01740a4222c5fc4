"""For `explain`: whether VBE pays, against not deduplicating."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from embbench.analysis.break_even import break_even
from embbench.analysis.stats.estimates import paired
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

_ASSUMED = (
    "assumed: a rank's full batch is as large as its largest feature, "
    "and each other feature's bags repeat evenly to fill it"
)


def compare_deduplication(
    client: Client, jobs: Sequence[Job], report: Report, setbacks: Setbacks, progress: Progress
) -> list[Deduplication]:
    timed = {case.id for case in report.cases if case.is_timed}
    comparisons: list[Deduplication] = []
    for number, job in enumerate(jobs):
        phases = tuple(phase for phase in ("forward", "step") if job.case_id(phase) in timed)
        if not phases or not report.workloads[job.workload.name].params.indices:
            continue
        own_cases = [case_id for case_id in map(job.case_id, job.phases) if case_id in timed]
        job = replace(job, phases=phases)
        name = f"{job.workload.name}/{job.backend}"
        progress.advance("VBE against repeated lookups", name, number / len(jobs))
        where = "against repeated lookups"
        with setbacks.attempt(own_cases, where, RunNote.REPEATS_NOT_TIMED, name=name):
            _check_can_run(client, job, report)
            processes = [
                client.call(job.settings.timeout_s, Service.time_deduplication, job)
                for _ in range(job.settings.processes)
            ]
            comparisons += _comparisons(job, processes)
    return comparisons


def _check_can_run(client: Client, job: Job, report: Report) -> None:
    workload = job.workload
    # The pass uses both layouts, so it would blame this one for the other's fault.
    for case in report.cases:
        if case.backend == job.backend and case.status == "failed" and case.phase in job.phases:
            raise UserError(f"{case.id} failed")
    if workload.pooling == "none":
        raise UserError("VBE needs pooling")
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
        estimates = {way: paired(samples[way], repeated, error_rate) for way in samples}
        # The real duplication comes last, so that it stands where two have the same lookups.
        relative_times = {lookups[way]: 1 / estimates[way].ratio for way in sorted(estimates)}
        yield Deduplication(
            job.workload.name,
            job.backend,
            phase,
            median(map(median, samples["vbe"])),
            median(map(median, repeated)),
            estimates["vbe"].ratio,
            estimates["vbe"].low,
            estimates["vbe"].high,
            lookups["vbe"],
            lookups["repeated"],
            lookups["repeated"] / lookups["vbe"],
            break_even(relative_times, lookups["repeated"]),
            is_captured=captured_rank is not None,
            basis=_basis(job, captured_rank, processes[0].ranks),
        )


def _basis(job: Job, captured_rank: int | None, ranks: int) -> str:
    if samples := job.workload.planned_batch_size:
        return f"assumed: each feature's bags repeat evenly to fill the plan's batch of {samples:,}"
    if captured_rank is None:
        return _ASSUMED
    if ranks == 1:
        return "the captured inverse_indices"
    return (
        f"the captured inverse_indices of rank {captured_rank}; the other ranks are assumed to "
        "have as many samples, with even repeats"
    )
