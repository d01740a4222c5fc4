"""What the measuring commands share: the request, progress, saving as results arrive, and the exit code."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from embbench.analysis.summary import summarise
from embbench.backends.registry import DEFAULT_BACKENDS, target_of
from embbench.cli import exits
from embbench.cli.options import Flags
from embbench.cli.output import emit_report, say, say_notes
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Server
from embbench.render.blocks import printable
from embbench.render.terminal import console_for
from embbench.report.records import PHASES, Report, Settings
from embbench.report.writing import DEFAULT_FOLDER, ReportFile, new_path
from embbench.runner import rounds
from embbench.runner.planning import Plan, Request, make_plan
from embbench.runner.results import Results
from embbench.workload.spec import Workload

Extension = Callable[[Server, Results, Report], Report]


def make_request(workloads: list[Workload], flags: Flags) -> Request:
    settings = Settings(
        **{item.name: flags[item.name] for item in fields(Settings) if item.name in flags}
    )
    if settings.time_s >= settings.timeout_s:
        raise UserError(
            f"--time {settings.time_s:g} does not fit within --timeout {settings.timeout_s:g}"
        )
    backends = {name: target_of(name) for name in flags["backends"] or DEFAULT_BACKENDS}
    phases = tuple(phase for phase in PHASES if phase in (flags["phases"] or PHASES))
    return Request(
        workloads, backends, phases, settings, backends_were_named=bool(flags["backends"])
    )


def report_file(output: str | None, label: str) -> ReportFile:
    with blaming("-o"):
        if output is not None and not os.path.isdir(output) and not output.endswith("/"):
            return ReportFile(Path(output))
        return ReportFile(new_path(Path(output or DEFAULT_FOLDER), label))


def measure_and_report(
    server: Server, request: Request, flags: Flags, extend: Extension | None = None
) -> int:
    """Plan, measure in rounds, save and print. `extend` may add to the finished report, which is then saved again."""
    with closing(report_file(flags["output"], request.workloads[0].name)) as file:
        results = Results(make_plan(server, request))
        results.check_something_can_run()
        announce(
            results.plan,
            request,
            printed_later=flags["output_format"] in ("table", "markdown", "html"),
        )
        (report,), is_interrupted = collect(
            [results], [file], partial(rounds.run_rounds, server, results)
        )
        if extend and report.complete:
            try:
                report = extend(server, results, report)
                file.save(report)
            except KeyboardInterrupt:
                is_interrupted = True
        emit_report(report, flags["output_format"])
        return conclude([report], [file], is_interrupted)


def announce(plan: Plan, request: Request, *, printed_later: bool) -> None:
    if not printed_later:
        say_notes(request.workloads)
        for warning in plan.blank.warnings:
            say(warning, "warning")
    if request.settings.device == "auto":
        say(f"--device auto chose {plan.device.device}: {plan.device.why}.")


def collect(
    results: Sequence[Results], files: Sequence[ReportFile], work: Callable[[rounds.Progress], None]
) -> tuple[list[Report], bool]:
    """Do the work, and save what there is as it arrives and however it ends. Also says if it was interrupted."""
    is_interrupted = False

    def save(*, always: bool) -> list[Report]:
        if not always and not all(file.is_due() for file in files):
            return []
        reports = [summarise(one.report()) for one in results]
        for report, file in zip(reports, files, strict=True):
            if any(case.status != "unsupported" for case in report.cases) or report.complete:
                file.save(report)
        return reports

    try:
        with _progress_display() as show:

            def progress(doing: str, share: float) -> None:
                save(always=False)
                show(doing, share)

            work(progress)
    except KeyboardInterrupt:
        is_interrupted = True
        say("Interrupted.", "warning")
    finally:
        with _uninterrupted():
            reports = save(always=True)
    return reports, is_interrupted


def conclude(reports: Sequence[Report], files: Sequence[ReportFile], is_interrupted: bool) -> int:
    for file in files:
        if file.error:
            raise UserError(f"the results above are not saved: {file.error}")
        if file.saved:
            say(f"Saved {file.path}")
    if is_interrupted:
        return exits.INTERRUPTED
    return (
        exits.FAILED
        if any(case.status == "failed" for report in reports for case in report.cases)
        else exits.OK
    )


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cost the results."""
    handlers = {
        name: signal.signal(name, signal.SIG_IGN)
        for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for name, handler in handlers.items():
            signal.signal(name, handler)


@contextmanager
def _progress_display() -> Iterator[rounds.Progress]:
    """A bar on a terminal; in a log, a line for each stage."""
    if not sys.stderr.isatty():
        stages: set[str] = set()

        def log(doing: str, _: float) -> None:
            if (stage := doing.partition(":")[0]) not in stages:
                stages.add(stage)
                say(f"Measuring, {stage}")

        yield log
        return
    columns = (
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Redrawn only between cases: a refresh thread would compete with the kernel for a core.
    with Progress(
        *columns, console=console_for(sys.stderr), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, share: bar.update(
            task, description=printable(doing), completed=share, refresh=True
        )
