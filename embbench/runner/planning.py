"""Decides the device, and which cases will run, before any table is allocated."""

import sys
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from embbench import __version__
from embbench.errors import UserError
from embbench.formats import REPORT_FORMAT, VERSIONS
from embbench.launch.fork_server import Server
from embbench.launch.workers import WorkerError
from embbench.report.records import Environment, Report, Settings
from embbench.runner.memory import check_fits
from embbench.system import host, privacy
from embbench.system.git import checked_out
from embbench.system.installation import Installation, diagnose, installed_wheels
from embbench.worker.messages import BackendSurvey, Description, DeviceFacts, Job
from embbench.workload.spec import Workload

_SURVEY_TIMEOUT_S = 600.0  # a short --timeout is for cases, not for imports
_FBGEMM_MODULE = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


@dataclass(frozen=True)
class Request:
    workloads: list[Workload]
    backends: dict[str, str]  # name to module:Class
    phases: tuple[str, ...]
    settings: Settings
    backends_were_named: bool = True
    allocated: list[Workload] | None = (
        None  # the parts that this process holds, if not the whole workloads
    )
    copies: int = 1  # workers that hold the tables at the same time


@dataclass(frozen=True)
class Plan:
    blank: Report  # all but the cases
    device: DeviceFacts
    jobs: list[Job]  # with every phase asked for
    declined: dict[str, str]  # reasons, by case id
    descriptions: dict[str, Description]
    simulated_backends: set[str]
    checkout_unused: bool


def make_plan(server: Server, request: Request) -> Plan:
    device = find_device(server, request.settings.device)
    cache = request.settings.cache
    if cache == "auto":
        cache = "cold" if device.gpu else "warm"
    settings = replace(request.settings, device=device.device, cache=cache)
    held = request if request.allocated is None else replace(request, workloads=request.allocated)
    for workload in held.workloads:
        check_fits(
            workload,
            trains="backward" in request.phases,
            gpu_free_bytes=device.free_bytes,
            copies=request.copies,
        )
    preload(server, request, device)
    surveys, warnings = _survey_backends(server, held, device)
    checkout = server.interpreter.checkout
    checkout_unused = checkout is not None and not any(
        survey.uses_checkout for survey in surveys.values()
    )
    jobs = [
        Job(workload, backend, request.backends[backend], request.phases, settings)
        for workload in request.workloads
        for backend in surveys
    ]
    reasons = {
        job.case_id(p): surveys[job.backend].declined.get((job.workload.name, p))
        for job in jobs
        for p in job.phases
    }
    descriptions = {
        workload.name: _describe(server, workload, settings) for workload in request.workloads
    }
    blank = Report(
        REPORT_FORMAT,
        VERSIONS["report"],
        complete=False,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        environment=_environment(settings, device, list(surveys.values()), checkout or Path.cwd()),
        settings=settings,
        workloads={
            name: privacy.without_paths(description.record)
            for name, description in descriptions.items()
        },
        cases=[],
        warnings=[
            privacy.scrub(warning)
            for warning in warnings + _crowding(settings) + _all_hits(request, descriptions)
        ],
    )
    declined = {case: reason for case, reason in reasons.items() if reason}
    return Plan(
        blank,
        device,
        jobs,
        declined,
        descriptions,
        {name for name in surveys if surveys[name].simulated},
        checkout_unused,
    )


def find_device(server: Server, wanted: str) -> DeviceFacts:
    try:
        facts: DeviceFacts = server.call(_SURVEY_TIMEOUT_S, "find_device", wanted)
    except WorkerError as error:
        raise UserError(f"--device {wanted}: {error}") from None
    return facts


def preload(server: Server, request: Request, device: DeviceFacts) -> None:
    if device.gpu is None and set(request.backends) - {"torch", "triton"}:
        server.prepare("preload", _FBGEMM_MODULE)
    for trace in {workload.trace for workload in request.workloads if workload.trace}:
        server.prepare("hold", trace)


def survey_backend(
    server: Server, target: str, workloads: list[Workload], device: DeviceFacts
) -> BackendSurvey:
    survey: BackendSurvey = server.call(
        _SURVEY_TIMEOUT_S, "survey_backend", target, workloads, device.device
    )
    return survey


def _survey_backends(
    server: Server, request: Request, device: DeviceFacts
) -> tuple[dict[str, BackendSurvey], list[str]]:
    surveys, warnings = {}, []
    for name, target in request.backends.items():
        try:
            surveys[name] = survey_backend(server, target, request.workloads, device)
        except WorkerError as error:
            is_ours = (
                name in ("fbgemm", "fbgemm-nbit") and server.interpreter.python == sys.executable
            )
            trouble = (
                _fbgemm_trouble(str(error), device) if is_ours else f"it does not load: {error}"
            )
            if request.backends_were_named:
                cases = [
                    (workload.name, phase)
                    for workload in request.workloads
                    for phase in request.phases
                ]
                surveys[name] = BackendSurvey({}, dict.fromkeys(cases, trouble))
            else:
                warnings.append(f"Going on without the {name} backend: {trouble}.")
    return surveys, warnings


def _fbgemm_trouble(error: str, device: DeviceFacts) -> str:
    diagnosis = diagnose(
        Installation(device.versions["torch"], installed_wheels(), device.gpu is not None, error)
    )
    return f"{diagnosis.problem if diagnosis else error}; `embbench doctor` gives the command that mends it"


def _describe(server: Server, workload: Workload, settings: Settings) -> Description:
    try:
        description: Description = server.call(
            max(settings.timeout_s, _SURVEY_TIMEOUT_S), "describe", workload
        )
    except WorkerError as error:
        raise UserError(f"cannot make the batches of workload {workload.name}: {error}") from None
    return description


def _environment(
    settings: Settings, device: DeviceFacts, surveys: list[BackendSurvey], folder: Path
) -> Environment:
    versions = {"embbench": __version__} | device.versions
    for survey in surveys:
        versions |= survey.versions
    hardware, commit = host.hardware(device.gpu), checked_out(folder)
    return Environment(
        device.device,
        hardware,
        settings.threads,
        settings.cache,
        versions,
        commit,
        privacy.switches(),
    )


def _crowding(settings: Settings) -> list[str]:
    if settings.threads <= (cores := host.cores()):
        return []
    return [
        f"--threads {settings.threads} is more than the {cores:g} cores allowed here, so times include waiting."
    ]


def _all_hits(request: Request, descriptions: dict[str, Description]) -> list[str]:
    return [
        f"The batches of {one.name} fit the UVM cache, so only hits are timed; raise --batches or lower --cache-ratio."
        for one in request.workloads
        if one.placement == "uvm-cached"
        and one.batches * descriptions[one.name].traffic["forward"].unique_weights
        <= one.cache_ratio * descriptions[one.name].record.params.table_bytes
    ]
