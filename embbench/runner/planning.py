"""Decides the device, and which cases will run, before any table is allocated."""

import sys
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from embbench.errors import UserError
from embbench.formats import REPORT_FORMAT, VERSIONS
from embbench.launch.client import Client, WorkerError
from embbench.report.records import Environment, Report, Settings
from embbench.runner.memory import check_fits, uses_of
from embbench.runner.progress import Progress
from embbench.system import host, privacy
from embbench.system.git import checked_out, why_git_declines
from embbench.system.installation import Installation, diagnose, installed_wheels
from embbench.system.variants import variant_of
from embbench.version import METHOD, VERSION
from embbench.worker.messages import BackendSurvey, Description, DeviceFacts, Job, Service
from embbench.workload.spec import Workload

SURVEY_TIMEOUT_S = 600.0  # a short --timeout is for cases, not for imports
_FBGEMM_MODULE = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
_FBGEMM_BACKENDS = ("fbgemm", "fbgemm-nbit")


@dataclass(frozen=True)
class Request:
    workloads: list[Workload]
    backends: dict[str, str]  # name to module:Class
    phases: tuple[str, ...]
    settings: Settings
    backends_were_named: bool = True
    allocated: list[Workload] | None = None  # the parts that a rank holds of the workloads
    keeps_unloaded: bool = False  # as unsupported cases, so that two sides have the same jobs
    copies: int = 1  # workers that hold the tables at the same time


@dataclass(frozen=True)
class Schedule:
    blank: Report  # all but the cases
    device: DeviceFacts
    jobs: list[Job]  # with every phase asked for
    declined: dict[str, str]  # reasons, by case id
    descriptions: dict[str, Description]  # by workload name
    surveys: dict[str, BackendSurvey]  # by backend
    not_loaded: dict[str, str]  # why, by case id, for backends that the user named


def make_schedule(client: Client, request: Request) -> Schedule:
    device = find_device(client, request.settings.device)
    settings = _decided(request.settings, device)
    held = request if request.allocated is None else replace(request, workloads=request.allocated)
    preload(client, request, device)
    surveys, warnings = _survey_backends(client, held, device)
    for workload in held.workloads:
        uses = uses_of(workload, request.phases, surveys)
        check_fits(workload, uses, gpu_free_bytes=device.free_bytes, copies=request.copies)
    jobs = [
        Job(workload, backend, request.backends[backend], request.phases, settings)
        for workload in request.workloads
        for backend in surveys
    ]
    descriptions = {one.name: _describe(client, one, settings) for one in request.workloads}
    warnings = _unusable_gpu(request, device) + warnings
    warnings += _crowding(settings) + _all_hits(request.workloads, descriptions)
    folder = client.interpreter.checkout or Path.cwd()
    if reason := why_git_declines(folder):
        warnings.append(f"The report names no commit, since git declines this checkout: {reason}")
    blank = Report(
        REPORT_FORMAT,
        VERSIONS["report"],
        complete=False,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        environment=_environment(settings, device, list(surveys.values()), folder),
        settings=settings,
        workloads={name: privacy.without_paths(one.record) for name, one in descriptions.items()},
        cases=[],
        warnings=[privacy.scrub(warning) for warning in warnings],
        method=METHOD,
    )
    declined, not_loaded = _declined(jobs, surveys), _not_loaded(jobs, surveys)
    return Schedule(blank, device, jobs, declined, descriptions, surveys, not_loaded)


def announce(schedule: Schedule, request: Request, progress: Progress) -> None:
    # Said in every format, so that nobody waits for a run on the wrong device.
    urgent = [privacy.scrub(warning) for warning in _unusable_gpu(request, schedule.device)]
    for warning in urgent:
        progress.say(warning, "bad")
    notes = [note.text for workload in request.workloads for note in workload.notes]
    for warning in dict.fromkeys([*notes, *schedule.blank.warnings]):
        if warning not in urgent:
            progress.warn_early(warning)
    if request.settings.device == "auto":
        progress.say(f"--device auto chose {schedule.device.device}: {schedule.device.why}.")


def find_device(client: Client, wanted: str) -> DeviceFacts:
    try:
        return client.call(SURVEY_TIMEOUT_S, Service.find_device, wanted)
    except WorkerError as error:
        raise UserError(f"--device {wanted}: {error}") from None


def _unusable_gpu(request: Request, device: DeviceFacts) -> list[str]:
    if not device.unusable_gpu:
        return []
    if device.gpu is None:
        return [
            f"Measuring the CPU, NOT the GPU: {device.unusable_gpu}. "
            "`embbench doctor` says how to fix it; --device cpu says that the CPU is meant."
        ]
    if not _may_use_fbgemm(request):
        return []
    return [
        f"FBGEMM cannot run on the {device.gpu.name}: {device.unusable_gpu}. "
        "`embbench doctor` says how to fix it."
    ]


def _may_use_fbgemm(request: Request) -> bool:
    return bool(set(request.backends) - {"torch", "triton"})


def _decided(settings: Settings, device: DeviceFacts) -> Settings:
    cache = settings.cache
    if cache == "auto":
        cache = "cold" if device.gpu else "warm"
    return replace(settings, device=device.device, cache=cache)


def preload(client: Client, request: Request, device: DeviceFacts) -> None:
    # Preloading hides the cards from later workers, which would then miss an unusable one.
    if device.gpu is None and not device.unusable_gpu and _may_use_fbgemm(request):
        client.preload(_FBGEMM_MODULE)
    for trace in {workload.trace for workload in request.workloads if workload.trace}:
        client.hold_trace(trace)


def _survey_backends(
    client: Client, request: Request, device: DeviceFacts
) -> tuple[dict[str, BackendSurvey], list[str]]:
    surveys, warnings = {}, []
    cases = [(one.name, phase) for one in request.workloads for phase in request.phases]
    for name, target in request.backends.items():
        if device.gpu and device.unusable_gpu and name in _FBGEMM_BACKENDS:
            surveys[name] = BackendSurvey({}, dict.fromkeys(cases, device.unusable_gpu))
            continue
        try:
            surveys[name] = client.call(
                SURVEY_TIMEOUT_S, Service.survey_backend, target, request.workloads, device.device
            )
        except WorkerError as error:
            trouble = _why_not_loaded(client, name, str(error), device)
            if request.backends_were_named:
                surveys[name] = BackendSurvey({}, {}, load_error=trouble)
            elif request.keeps_unloaded:
                surveys[name] = BackendSurvey({}, dict.fromkeys(cases, trouble))
            else:
                warnings.append(f"Going on without the {name} backend: {trouble}.")
    return surveys, warnings


def _why_not_loaded(client: Client, backend: str, error: str, device: DeviceFacts) -> str:
    # The installed wheels are known only for this environment.
    if backend not in _FBGEMM_BACKENDS or client.interpreter.python != sys.executable:
        return f"it does not load: {error}"
    torch, variant = device.versions["torch"], variant_of(device.versions)
    found = Installation(torch, installed_wheels(), bool(device.gpu), error, variant)
    diagnosis = diagnose(found)
    problem = diagnosis.problem if diagnosis else error
    return f"{problem}; `embbench doctor` gives the command that fixes it"


def _declined(jobs: list[Job], surveys: dict[str, BackendSurvey]) -> dict[str, str]:
    return {
        job.case_id(phase): reason
        for job in jobs
        for phase in job.phases
        if (reason := surveys[job.backend].declined.get((job.workload.name, phase)))
    }


def _not_loaded(jobs: list[Job], surveys: dict[str, BackendSurvey]) -> dict[str, str]:
    return {
        job.case_id(phase): reason
        for job in jobs
        for phase in job.phases
        if (reason := surveys[job.backend].load_error)
    }


def _describe(client: Client, workload: Workload, settings: Settings) -> Description:
    try:
        return client.call(max(settings.timeout_s, SURVEY_TIMEOUT_S), Service.describe, workload)
    except WorkerError as error:
        raise UserError(f"cannot make the batches of workload {workload.name}: {error}") from None


def _environment(
    settings: Settings, device: DeviceFacts, surveys: list[BackendSurvey], folder: Path
) -> Environment:
    versions = {"embbench": VERSION} | device.versions
    for survey in surveys:
        versions |= survey.versions
    return Environment(
        device.device,
        host.hardware(device.gpu),
        settings.threads,
        settings.cache,
        versions,
        checked_out(folder),
        privacy.switches(),
    )


def _crowding(settings: Settings) -> list[str]:
    if settings.threads <= (cores := host.cores()):
        return []
    return [
        f"--threads {settings.threads} is more than the {cores:g} cores allowed here, "
        "so times include waiting."
    ]


def _all_hits(workloads: list[Workload], descriptions: dict[str, Description]) -> list[str]:
    warnings = []
    for workload in workloads:
        described = descriptions[workload.name]
        row_bytes = min(traffic.unique_weights for traffic in described.traffic.values())
        cache_bytes = workload.cache_ratio * described.record.params.table_bytes
        if workload.placement == "uvm-cached" and workload.batches * row_bytes <= cache_bytes:
            warnings.append(
                f"The batches of {workload.name} fit the UVM cache, so only hits are timed; "
                "raise --batches or lower --cache-ratio."
            )
    return warnings
