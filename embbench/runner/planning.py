"""Decides the device, and which cases will run, before any table is allocated."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from embbench.backends.registry import BUILT_IN, FBGEMM, library_of, modules_to_preload
from embbench.errors import UserError
from embbench.formats import REPORT_FORMAT, VERSIONS
from embbench.launch.client import Client, WorkerError
from embbench.notes.note import Note, sentences
from embbench.notes.results import RunNote
from embbench.report.records import Environment, Report, WorkloadRecord
from embbench.report.settings import Settings
from embbench.runner.memory import check_fits, copies_that_fit, uses_of
from embbench.runner.progress import Progress
from embbench.runner.readiness import (
    SURVEY_TIMEOUT_S,
    check_threads,
    fbgemm_error,
    find_device,
    is_absent,
)
from embbench.system import host, privacy
from embbench.system.git import checked_out, why_git_declines
from embbench.version import METHOD, VERSION
from embbench.worker.messages import BackendSurvey, Description, DeviceFacts, Job, Service
from embbench.worker.phases import trains
from embbench.workload.spec import Workload

_MOST_AT_ONCE = 5


@dataclass(frozen=True)
class Request:
    workloads: list[Workload]
    backends: dict[str, str]  # name to target
    phases: tuple[str, ...]
    settings: Settings
    backends_were_named: bool = True
    allocated: list[Workload] | None = None  # the parts that a rank holds of the workloads
    # A backend that does not load keeps its cases, as unsupported, so `ab` can pair the jobs.
    keeps_unloaded: bool = False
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
    most_at_once: dict[tuple[str, str], int]  # processes, by workload name and backend


def make_schedule(client: Client, request: Request) -> Schedule:
    check_threads(request.settings.threads)
    device = find_device(client, request.settings.device)
    settings = _decided(request.settings, device)
    held = request if request.allocated is None else replace(request, workloads=request.allocated)
    preload(client, request, device)
    surveys, caveats = survey_backends(client, held, device)
    if not held.workloads:  # a rank without tables may still write the report, with its notes
        whole, _ = survey_backends(client, request, device)
        surveys = {name: replace(survey, declined={}) for name, survey in whole.items()}
    for workload in held.workloads:
        uses = uses_of(workload, request.phases, surveys)
        check_fits(workload, uses, gpu_free_bytes=device.free_bytes, copies=request.copies)
    jobs = [
        Job(workload, backend, request.backends[backend], request.phases, settings)
        for workload in request.workloads
        for backend in surveys
    ]
    descriptions = _describe(client, request.workloads, settings)
    for workload in request.workloads if device.gpu else ():
        _check_cache_misses(workload, descriptions[workload.name])
    folder = client.interpreter.checkout or Path.cwd()
    if reason := why_git_declines(folder):
        caveats.append(RunNote.NO_COMMIT.note(reason=privacy.scrub(reason)))
    blank = Report(
        REPORT_FORMAT,
        VERSIONS["report"],
        complete=False,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        environment=_environment(settings, device, list(surveys.values()), folder),
        settings=settings,
        workloads={
            name: _with_stored_path(description.record)
            for name, description in descriptions.items()
        },
        cases=[],
        caveats=caveats,
        method=METHOD,
    )
    declined, not_loaded = _declined(jobs, surveys), _not_loaded(jobs, surveys)
    at_once = {(job.workload.name, job.backend): _most_at_once(job, surveys) for job in jobs}
    return Schedule(blank, device, jobs, declined, descriptions, surveys, not_loaded, at_once)


def _with_stored_path(record: WorkloadRecord) -> WorkloadRecord:
    if trace := record.spec.get("trace"):
        return replace(record, spec=record.spec | {"trace": privacy.stored_path(trace)})
    return record


def _most_at_once(job: Job, surveys: dict[str, BackendSurvey]) -> int:
    """A plug-in's processes run alone: two might race to build one file, and one could not be
    paused with all its child processes while the other samples.
    """
    if job.settings.device != "cpu" or job.settings.threads > 1 or job.backend not in BUILT_IN:
        return 1
    use = surveys[job.backend].use(job.workload, trains(job.phases))
    return max(1, min(int(host.cores()), _MOST_AT_ONCE, copies_that_fit(job.workload, use)))


def announce(schedule: Schedule, request: Request, progress: Progress) -> None:
    notes = [note for workload in request.workloads for note in workload.notes]
    for warning in sentences([*notes, *schedule.blank.caveats]):
        progress.warn_early(warning)
    if request.settings.device == "auto":
        progress.say(f"--device auto chose {schedule.device.device}: {schedule.device.why}.")


def _decided(settings: Settings, device: DeviceFacts) -> Settings:
    cache = settings.cache
    if cache == "auto":
        cache = "cold" if device.gpu else "warm"
    return replace(settings, device=device.device, cache=cache)


def preload(client: Client, request: Request, device: DeviceFacts) -> None:
    if device.gpu is None:
        for module in modules_to_preload(request.backends):
            client.preload(module)
    for trace in {workload.trace for workload in request.workloads if workload.trace}:
        client.hold_trace(trace)


def survey_backends(
    client: Client, request: Request, device: DeviceFacts
) -> tuple[dict[str, BackendSurvey], list[Note]]:
    surveys, notes = {}, []
    cases = [(workload.name, phase) for workload in request.workloads for phase in request.phases]
    for name, target in request.backends.items():
        library = library_of(name)
        if library is FBGEMM and device.unusable_gpu:
            raise fbgemm_error(client, device, name, device.unusable_gpu)
        try:
            surveys[name] = client.call(
                SURVEY_TIMEOUT_S, Service.survey_backend, target, request.workloads, device.device
            )
        except UserError as error:
            # A wrong target is the user's mistake only if the user typed it. On a git: side, the
            # error may be that the commit's own code would not run, which must stop the command.
            if ":" in name or client.interpreter.checkout:
                raise
            surveys[name] = BackendSurvey({}, {}, load_error=f"it does not load: {error}")
        except WorkerError as error:
            if (
                library
                and not request.backends_were_named
                and is_absent(library, str(error), client)
            ):
                notes.append(RunNote.NOT_INSTALLED.note(backend=name, library=library.name))
                if request.keeps_unloaded:
                    reason = f"{library.name} is not installed"
                    surveys[name] = BackendSurvey({}, dict.fromkeys(cases, reason))
            # On a git: side it may be the commit that is broken, and not the installation.
            elif library is FBGEMM and not client.interpreter.checkout:
                raise fbgemm_error(client, device, name, str(error)) from None
            else:
                surveys[name] = BackendSurvey({}, {}, load_error=f"it does not load: {error}")
    return surveys, notes


def _declined(jobs: list[Job], surveys: dict[str, BackendSurvey]) -> dict[str, str]:
    return {
        job.case_id(phase): privacy.scrub(reason)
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


def _describe(
    client: Client, workloads: list[Workload], settings: Settings
) -> dict[str, Description]:
    descriptions = {}
    with client.worker(max(settings.timeout_s, SURVEY_TIMEOUT_S)) as worker:
        for workload in workloads:
            worker.restart_timeout()
            try:
                descriptions[workload.name] = worker.call(Service.describe, workload)
            except WorkerError as error:
                raise UserError(
                    f"cannot make the batches of workload {workload.name}: {error}"
                ) from None
    return descriptions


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


def _check_cache_misses(workload: Workload, described: Description) -> None:
    """The batches repeat, so a UVM cache that holds them all would never miss."""
    if workload.placement != "uvm-cached" or workload.cache_ratio == 1:
        return
    row_bytes = min(traffic.unique_weights for traffic in described.traffic.values())
    if workload.batches * row_bytes <= workload.cache_ratio * (
        described.record.params.table_bytes or 0
    ):
        raise UserError(
            f"the {workload.batches} batches of {workload.name} fit the UVM cache, so no cache "
            "miss would be timed. Raise --batches or lower --cache-ratio. To time only hits, "
            "pass --cache-ratio 1"
        )
