"""`selftest`: check the timers and every built-in backend, then benchmark those that run."""

import platform
import re
import textwrap
from contextlib import closing
from dataclasses import replace
from functools import partial

from embbench import exits
from embbench.backends.registry import BUILT_IN, library_of
from embbench.commands.answers import Answer, Front
from embbench.commands.run import planned
from embbench.commands.saving import Outcome, claimed, collect
from embbench.commands.selftest.workloads import edge_cases, timed_workloads
from embbench.launch import fork_server
from embbench.launch.fork_server import Client, ReusedWorker
from embbench.launch.workers import CALL_FAILURES, remote
from embbench.notes import RunNote
from embbench.render.views.selftest import selftest_view
from embbench.report.records import Check, SelfTest, TimerReading
from embbench.report.settings import Settings
from embbench.report.writing import ReportFile
from embbench.runner.planning import survey_backend
from embbench.runner.readiness import is_absent, prepare_device
from embbench.system.privacy import scrub
from embbench.units import duration, significant
from embbench.version import VERSION
from embbench.worker.messages import Survey, Task
from embbench.worker.phases import PHASES
from embbench.workload.spec import Workload

_MOST_FAILURES = 3  # of one backend. Each costs a new worker, and perhaps a whole timeout
_TIMER_TOLERANCE = 0.05
_TIMEOUT_S = 120.0
_GPU_SCALE, _CPU_SCALE = 1.0, 0.005
_ROW_BYTES = 512  # of the widest timed workload
_LONGEST_DETAIL = 500
_FOLDERS = re.compile(r"(?<![\w/])~?/(?:[^\s/]+/)*(?=\S)")


def selftest(front: Front, asked: Settings) -> int:
    front.begin("Starting")
    with (
        fork_server.start_client(threads=1) as client,
        claimed(front, "selftest") as files,
    ):
        device = prepare_device(client, asked, BUILT_IN)
        scale, processes = (_GPU_SCALE, 2) if device.gpu else (_CPU_SCALE, 1)
        settings = Settings(device.device, processes=processes, time_s=0.05, timeout_s=_TIMEOUT_S)
        front.say(f"Checking the timers on {device.device}")
        readings, checks = _check_timers(client, settings)

        versions, runnable = {"embbench": VERSION} | device.versions, []
        for name in BUILT_IN:
            front.say(f"Checking the {name} backend")
            quick = replace(settings, cache="warm", time_s=0)
            cases = [[_task(each, name, quick) for each in case] for case in edge_cases()]
            try:
                survey = survey_backend(client, [task for case in cases for task in case])
            except CALL_FAILURES as error:
                checks.append(_not_loaded(client, name, str(error)))
                continue
            versions |= survey.versions
            if obstacle := _obstacle(name, survey, device.device):
                checks.append(obstacle)
            else:
                checks.append(_check_edge_cases(client, name, cases, survey))
                runnable.append(name)

        timed = [
            _task(each, name, settings) for each in timed_workloads(scale) for name in runnable
        ]
        checks = list(map(_shareable, checks))
        outcome, check = _benchmark(client, timed, checks, files, front)
        checks.append(_shareable(check))
    why_no_gpu = "--device cpu was given" if asked.device == "cpu" else _without_paths(device.why)
    result = SelfTest(
        passed=all(check.status != "failed" for check in checks),
        device=device.device,
        gpu=device.gpu,
        why_no_gpu=None if device.gpu else why_no_gpu,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
        checks=checks,
        timer_readings=readings,
        report=outcome.reports[0] if outcome.reports else None,
    )
    code = outcome.conclude(
        front, Answer(result, partial(selftest_view, result, details=front.details))
    )
    return code or (exits.OK if result.passed else exits.FAILED)


def _task(workload: Workload, backend: str, settings: Settings) -> Task:
    return Task(workload, backend, BUILT_IN[backend].target, tuple(PHASES), settings)


def _check_timers(client: Client, settings: Settings) -> tuple[list[TimerReading], list[Check]]:
    try:
        readings = client.call(settings.timeout_s, remote.machine.read_timers, settings)
    except CALL_FAILURES as error:
        return [], [Check("timers", "failed", str(error))]
    return readings, [_judge_timer(timer, readings) for timer in ("call", "device")]


def _judge_timer(timer: str, readings: list[TimerReading]) -> Check:
    taken = [reading for reading in readings if reading.timer == timer]
    if not taken:
        return Check(f"{timer} time", "skipped", "it exists only on a GPU")
    is_right, details = True, []
    for each in taken:
        is_right &= abs((each.read_us or 0) / each.expected_us - 1) <= _TIMER_TOLERANCE
        read = duration(each.read_us) if each.read_us else "nothing"
        details.append(f"{each.work} measured {read}, and should be {duration(each.expected_us)}")
    return Check(f"{timer} time", "ok" if is_right else "failed", "; ".join(details))


def _not_loaded(client: Client, name: str, error: str) -> Check:
    if (library := library_of(name)) and is_absent(library, error, client):
        return Check(name, "skipped", f"{library.name} is not installed")
    return Check(name, "failed", f"it does not load (see `embbench doctor`): {error}")


def _obstacle(name: str, survey: Survey, device: str) -> Check | None:
    """Why the backend would run no kernel."""
    if survey.needs_gpu and device == "cpu":
        return Check(name, "skipped", "it needs a GPU")
    records = [case.record for case in survey.cases.values()]
    if any(case.simulated for case in records):
        return Check(name, "failed", "it ran no kernel: unset TRITON_INTERPRET")
    if all(case.reason for case in records):
        return Check(
            name, "failed", f"it ran no kernel, and declined every case: {records[0].reason}"
        )
    return None


def _check_edge_cases(client: Client, name: str, cases: list[list[Task]], survey: Survey) -> Check:
    """Of each case, the backend runs the first task that it takes."""
    verified = 0
    failures: list[str] = []
    with closing(ReusedWorker(client, _TIMEOUT_S)) as worker:
        for case in cases:
            for task in case:
                phases = tuple(p for p in PHASES if survey.cases[task.case_id(p)].is_open)
                if phases and len(failures) < _MOST_FAILURES:
                    try:
                        worker.call(remote.measure, replace(task, phases=phases), process=0)
                        verified += 1
                    except CALL_FAILURES as error:
                        failures.append(f"{task.workload.name}: {error}")
                    break
    if failures:
        return Check(name, "failed", "; ".join(failures))
    return Check(name, "ok", f"{verified} cases verified, {len(cases) - verified} declined")


def _benchmark(
    client: Client, tasks: list[Task], checks: list[Check], files: list[ReportFile], front: Front
) -> tuple[Outcome, Check]:
    result = partial(Check, "benchmark")
    if not tasks:
        return Outcome([]), result("failed", "no backend can run")
    try:
        results = planned(client, tasks, front)
        limits = client.call(
            _TIMEOUT_S, remote.machine.measure_limits, results.blank.settings, _ROW_BYTES
        )
    except CALL_FAILURES as error:  # such as too little memory; the other checks are still shown
        return Outcome([]), result("failed", str(error))
    results.blank = replace(results.blank, limits=limits)
    # The times must not be trusted later by someone who has only the report.
    results.blank.caveats.extend(
        RunNote.SELFTEST_FAILED.note(check=check.name, detail=check.detail)
        for check in checks
        if check.status == "failed"
    )
    outcome = collect([results], files, front)
    if outcome.is_interrupted:
        return outcome, result("failed", "interrupted")
    if failed := results.records("failed"):
        return outcome, result("failed", f"{failed[0].id}: {failed[0].reason}")
    return outcome, result("ok", f"a copy moves {significant(limits.stream_gb_per_s)} GB/s")


def _shareable(check: Check) -> Check:
    return replace(check, detail=textwrap.shorten(_without_paths(check.detail), _LONGEST_DETAIL))


def _without_paths(text: str) -> str:
    """A file's own name stays, since it often names the library at fault."""
    return _FOLDERS.sub("", scrub(text))
