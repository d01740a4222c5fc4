"""Decides which cases will run, and checks that they fit, before any table is allocated."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from embbench.backends.registry import BUILT_IN, FBGEMM, library_of
from embbench.errors import UserError
from embbench.formats import REPORT_FORMAT, VERSIONS
from embbench.launch.workers import Client, Worker, WorkerError, remote
from embbench.lists import grouped
from embbench.notes import Note, RunNote
from embbench.report.records import Case, Environment, Report, Status, WorkloadRecord
from embbench.runner.memory import check_fits
from embbench.runner.readiness import SURVEY_TIMEOUT_S, fbgemm_error, is_absent
from embbench.runner.results import PlannedTask, Results, SideName
from embbench.system import host, privacy
from embbench.system.git import checked_out, why_git_declines
from embbench.version import METHOD, VERSION
from embbench.worker.messages import Description, DeviceFacts, PlannedCase, Survey, Task
from embbench.workload.shared import numbers_in, shared, shared_batches
from embbench.workload.spec import Workload

_MOST_WITH_KEPT_BATCHES = 256  # each may hold an open file
_SHARE_OF_MEMORY_FOR_BATCHES = 1 / 6
_BYTES_OF_A_NUMBER = 12  # at most, where an index has a weight
_MOST_EARLY_NUMBERS = 2**26


def with_kept_batches(
    tasks: Sequence[Task], most_numbers: float = _MOST_EARLY_NUMBERS
) -> list[Task]:
    """Draws and checksums as many batches as there is room to keep for all later workers.

    A command calls this while the server is still importing torch. Larger batches wait until `plan`
    has found that they fit.
    """
    workloads = _workloads_of(tasks)
    room_bytes = host.available_memory() * _SHARE_OF_MEMORY_FOR_BATCHES
    room = min(most_numbers, room_bytes / _BYTES_OF_A_NUMBER)
    for name, workload in list(workloads.items())[:_MOST_WITH_KEPT_BATCHES]:
        if (room := room - numbers_in(workload)) < 0:
            break
        batches = shared_batches(workload)
        batches.sha256(workload)
        workloads[name] = replace(workload, inputs=batches)
    return [replace(task, workload=workloads[task.workload.name]) for task in tasks]


def _workloads_of(tasks: Sequence[Task]) -> dict[str, Workload]:
    return {task.workload.name: task.workload for task in tasks}


def plan(
    client: Client,
    tasks: Sequence[Task],
    device: DeviceFacts,
    *,
    side: SideName | None = None,
) -> Results:
    """`side` is one of an `ab`, whose two hold their tables at the same time."""
    asked = tasks[0].settings
    cache = ("cold" if device.gpu else "warm") if asked.cache == "auto" else asked.cache
    settings = replace(asked, device=device.device, cache=cache)
    tasks = [replace(task, settings=settings) for task in tasks]

    cases: dict[str, PlannedCase] = {}
    versions = {"embbench": VERSION} | device.versions
    caveats: list[Note] = []
    with client.worker(max(settings.timeout_s, SURVEY_TIMEOUT_S)) as scout:
        for asking in grouped(tasks, lambda task: task.backend).values():
            survey, absence = _survey(scout, client, asking, device)
            versions |= survey.versions
            caveats += absence
            if side or not absence:  # the sides must keep the same tasks
                cases |= survey.cases

        needs = defaultdict(list)
        for case in cases.values():
            if case.is_open:
                needs[case.record.workload].append(case.need)
        for name, workload in _workloads_of(tasks).items():
            check_fits(workload, needs[name], device.free_bytes, copies=2 if side else 1)
        tasks = with_kept_batches(tasks, math.inf)
        descriptions = {
            name: _describe(scout, workload, device)
            for name, workload in _workloads_of(tasks).items()
        }

    for case in cases.values():
        case.record = _completed(case.record, descriptions[case.record.workload])

    folder = client.interpreter.checkout or Path.cwd()
    if reason := why_git_declines(folder):
        caveats.append(RunNote.NO_COMMIT.note(reason=privacy.scrub(reason)))
    environment = Environment(
        device.device,
        host.hardware(device.gpu),
        settings.threads,
        settings.cache,
        versions,
        checked_out(folder),
        privacy.switches(),
    )
    blank = Report(
        REPORT_FORMAT,
        VERSIONS["report"],
        complete=False,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        environment=environment,
        settings=settings,
        workloads={name: _with_stored_path(each.record) for name, each in descriptions.items()},
        cases=[],
        caveats=caveats,
        method=METHOD,
    )
    planned = [
        PlannedTask(task, client, cases, side)
        for task in tasks
        if task.case_id(task.phases[0]) in cases
    ]
    return Results(blank, client, device, planned, chose_the_device=asked.device == "auto")


def survey_backend(client: Client, tasks: Sequence[Task]) -> Survey:
    """The tasks have one backend."""
    return client.call(SURVEY_TIMEOUT_S, remote.survey.survey_backend, tasks[0].target, tasks)


def _survey(
    scout: Worker, client: Client, tasks: Sequence[Task], device: DeviceFacts
) -> tuple[Survey, list[Note]]:
    """A backend that does not load fails its cases, unless the user or the installation is to
    blame. If nobody named it and its library is absent, it declines them with a note.
    """
    backend, is_commit = tasks[0].backend, client.interpreter.checkout is not None
    library = library_of(backend)
    if library is FBGEMM and device.unusable_gpu:
        raise fbgemm_error(client, device, backend, device.unusable_gpu)
    try:
        # A plug-in may disturb other code, and a commit's backend is known by what it imports.
        if backend not in BUILT_IN or is_commit:
            return survey_backend(client, tasks), []
        return scout.call(remote.survey.survey_backend, tasks[0].target, tasks), []
    except UserError as error:
        # A wrong target is the user's mistake only if the user typed it. On a git: side, the error
        # may be that the commit's code would not run, which must stop the command.
        if ":" in backend or is_commit:
            raise
        reason = str(error)
    except WorkerError as error:
        reason = str(error)
        if library and tasks[0].is_default and is_absent(library, reason, client):
            absence = RunNote.NOT_INSTALLED.note(backend=backend, library=library.name)
            return _all_cases(tasks, "unsupported", f"{library.name} is not installed"), [absence]
        # On a git: side it may be the commit that is broken, and not the installation.
        if library is FBGEMM and not is_commit:
            raise fbgemm_error(client, device, backend, reason) from None
    return _all_cases(tasks, "failed", f"it does not load: {reason}"), []


def _all_cases(tasks: Sequence[Task], status: Status, reason: str) -> Survey:
    records = [task.case(phase, status, reason) for task in tasks for phase in task.phases]
    # Where a backend fails to load, the commit may be why.
    return Survey(
        {case.id: PlannedCase(case, uses_checkout=status == "failed") for case in records}
    )


def _describe(scout: Worker, workload: Workload, device: DeviceFacts) -> Description:
    try:
        described = scout.call(remote.survey.describe, shared(workload))
    except WorkerError as error:
        raise UserError(f"cannot make the batches of workload {workload.name}: {error}") from None
    if device.gpu:
        _check_cache_misses(workload, described)
    return described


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


def _completed(case: Case, described: Description) -> Case:
    """With the work that it does, and with its backend's words as a report may hold them."""
    if case.reason:
        return replace(case, reason=privacy.scrub(case.reason))
    caveats, extra_work = (
        [replace(note, text=privacy.scrub(note.text)) for note in notes]
        for notes in (case.caveats, case.extra_work)
    )
    work = described.traffic[case.phase]
    return replace(
        case, lookups=described.lookups, bytes=work, caveats=caveats, extra_work=extra_work
    )


def _with_stored_path(record: WorkloadRecord) -> WorkloadRecord:
    if trace := record.spec.get("trace"):
        return replace(record, spec=record.spec | {"trace": privacy.stored_path(trace)})
    return record
