"""`selftest`: check the timers and every built-in backend, then benchmark those that run."""

import platform
import re
from collections.abc import Sequence
from dataclasses import replace

from embbench.analysis.summary import summarise
from embbench.backends.registry import BUILT_IN
from embbench.commands.run import measure, scheduled
from embbench.commands.saving import Outcome, claimed, report_path, save
from embbench.commands.selection import Selection
from embbench.commands.selftest.backends import check_backend
from embbench.commands.selftest.workloads import timed_workloads
from embbench.errors import UserError
from embbench.launch import fork_server
from embbench.launch.client import Client
from embbench.notes.results import RunNote
from embbench.report.records import Report
from embbench.report.selftest import Check, SelfTest, TimerReading
from embbench.report.settings import Settings
from embbench.report.writing import ReportFile
from embbench.runner import benches
from embbench.runner.planning import Request, preload
from embbench.runner.progress import Progress
from embbench.runner.readiness import find_device
from embbench.system.privacy import scrub
from embbench.units import counted, duration, significant
from embbench.version import VERSION
from embbench.worker.messages import DeviceFacts, Service
from embbench.worker.phases import PHASES

_TIMER_TOLERANCE = 0.05
_TIMEOUT_S = 120.0
_GPU_SCALE, _CPU_SCALE = 1.0, 0.005
_ROW_BYTES = 512  # of the widest timed workload
_LONGEST_DETAIL = 300
_FOLDERS = re.compile(r"(?<![\w/])~?/(?:[^\s/]+/)*(?=\S)")


def selftest(
    wanted_device: str, output: str | None, progress: Progress
) -> tuple[SelfTest, Outcome]:
    with (
        fork_server.start_client(threads=1) as client,
        claimed(report_path(output, "selftest")) as files,
    ):
        device = find_device(client, wanted_device)
        request = _request(device)
        preload(client, request, device)
        progress.say(f"Checking the timers on {device.device}")
        readings, checks = _check_timers(client, request.settings)
        versions = {"embbench": VERSION} | device.versions
        runnable = {}
        for name, target in request.backends.items():
            progress.say(f"Checking the {name} backend")
            checked = check_backend(client, name, target, replace(request.settings, cache="warm"))
            checks.append(checked.check)
            versions |= checked.versions
            if checked.can_run:
                runnable[name] = target
        measured, check = _benchmark(client, replace(request, backends=runnable), files, progress)
        checks = [_shareable(result) for result in (*checks, check)]
        reports = [_with_failures(report, checks) for report in measured.reports]
        outcome = save(reports, files, measured.is_interrupted)
    result = SelfTest(
        passed=all(check.status != "failed" for check in checks),
        device=device.device,
        gpu=device.gpu,
        why_no_gpu=None if device.gpu else _why_no_gpu(wanted_device, device),
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
        checks=checks,
        timer_readings=readings,
        report=reports[0] if reports else None,
    )
    return result, outcome


def _request(device: DeviceFacts) -> Request:
    scale, processes = (_GPU_SCALE, 2) if device.gpu else (_CPU_SCALE, 1)
    settings = Settings(device.device, processes=processes, time_s=0.05, timeout_s=_TIMEOUT_S)
    backends = {name: entry.target for name, entry in BUILT_IN.items()}
    return Request(timed_workloads(scale), backends, tuple(PHASES), settings)


def _why_no_gpu(wanted_device: str, device: DeviceFacts) -> str:
    if wanted_device == "cpu":
        return "--device cpu was given"
    return _without_paths(device.why)


def _check_timers(client: Client, settings: Settings) -> tuple[list[TimerReading], list[Check]]:
    try:
        readings = client.call(settings.timeout_s, Service.read_timers, settings)
    except benches.CASE_FAILURES as error:
        return [], [Check("timers", "failed", str(error))]
    return readings, [_judge_timer(timer, readings) for timer in ("call", "device")]


def _judge_timer(timer: str, readings: list[TimerReading]) -> Check:
    own = [reading for reading in readings if reading.timer == timer]
    if not own:
        return Check(f"{timer} time", "skipped", "it exists only on a GPU")
    is_right = all(
        abs((reading.read_us or 0) / reading.expected_us - 1) <= _TIMER_TOLERANCE for reading in own
    )
    return Check(f"{timer} time", "ok" if is_right else "failed", "; ".join(map(_described, own)))


def _described(reading: TimerReading) -> str:
    read = duration(reading.read_us) if reading.read_us else "nothing"
    return f"{reading.work} measured {read}, and should be {duration(reading.expected_us)}"


def _benchmark(
    client: Client, request: Request, files: Sequence[ReportFile], progress: Progress
) -> tuple[Outcome, Check]:
    if not request.backends:
        return Outcome([]), Check("benchmark", "failed", "no backend can run")
    try:
        results = scheduled(client, Selection(request), progress)
    except UserError as error:  # such as too little memory; the other checks are still shown
        return Outcome([]), Check("benchmark", "failed", str(error))
    outcome = measure(client, results, files, progress)
    if outcome.is_interrupted:
        return outcome, Check("benchmark", "failed", "interrupted")
    (report,) = outcome.reports
    try:
        limits = client.call(_TIMEOUT_S, Service.measure_limits, report.settings, _ROW_BYTES)
    except benches.CASE_FAILURES as error:
        return outcome, Check("benchmark", "failed", f"the bandwidth was not measured: {error}")
    outcome = replace(outcome, reports=[replace(report, limits=limits)])
    if failed := [case for case in report.cases if case.status == "failed"]:
        detail = f"{counted(len(failed), 'case')}, first {failed[0].id}: {failed[0].reason}"
        return outcome, Check("benchmark", "failed", detail)
    timed = counted(sum(case.is_timed for case in report.cases), "case")
    detail = f"{timed} timed; a copy moves {significant(limits.stream_gb_per_s)} GB/s"
    return outcome, Check("benchmark", "ok", detail)


def _shareable(check: Check) -> Check:
    detail = _without_paths(check.detail)
    if len(detail) > _LONGEST_DETAIL:
        detail = f"{detail[:_LONGEST_DETAIL]}..."
    return replace(check, detail=detail)


def _without_paths(text: str) -> str:
    """A file's own name stays, since it often names the library at fault."""
    return _FOLDERS.sub("", scrub(text))


def _with_failures(report: Report, checks: list[Check]) -> Report:
    """The times must not be trusted later by someone who has only the report."""
    notes = [
        RunNote.SELFTEST_FAILED.note(check=check.name, detail=check.detail)
        for check in checks
        if check.status == "failed"
    ]
    return summarise(replace(report, caveats=report.caveats + notes))
