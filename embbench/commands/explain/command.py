"""`explain`: run a workload, then take it apart.

By default it finds each table's cost and whether VBE pays. Under --details it also runs the other
layout, profiles the heaviest call, counts its load and measures the machine's bandwidth.
"""

import math
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from embbench.analysis.findings import findings, padding_costs
from embbench.commands.explain.deduplication import compare_deduplication
from embbench.commands.explain.profiles import Profiles, profile_cases, save_profiler_trace
from embbench.commands.explain.setbacks import Setbacks
from embbench.commands.explain.table_costs import cost_tables
from embbench.commands.options import ExplainOptions
from embbench.commands.run import planned
from embbench.commands.saving import Outcome, claimed, collect, report_path, save
from embbench.commands.selection import select
from embbench.errors import UserError, blaming
from embbench.formats import TRACE_FORMAT
from embbench.launch import fork_server
from embbench.launch.fork_server import Client
from embbench.launch.workers import WorkerError, remote
from embbench.notes.results import RunNote
from embbench.report.explanation import Explanation, Limits, Loads
from embbench.report.records import Report
from embbench.report.settings import Settings
from embbench.report.writing import check_not_an_input, check_writable
from embbench.runner.progress import Progress
from embbench.runner.results import Results
from embbench.runner.rounds import run_rounds
from embbench.sources.load import WorkloadOptions, load_model
from embbench.textfile import listing_reads
from embbench.worker.messages import case_id
from embbench.workload.footprint import Footprint
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_name
from embbench.workload.traffic import row_bytes

# The two passes get these shares of the time that the run took, so that `explain` takes less than
# twice as long as `run`. What the first leaves goes to the second.
_SHARE_FOR_VBE = 0.35
_SHARE_FOR_BOTH = 0.6


def explain(
    workloads: WorkloadOptions, options: ExplainOptions, output: str | None, progress: Progress
) -> Outcome:
    start = time.monotonic()
    measuring, profiler_trace = options.measuring, options.profiler_trace
    if profiler_trace:
        with blaming("--trace"):
            check_writable(profiler_trace, TRACE_FORMAT)
            if output and Path(output).resolve() == profiler_trace.resolve():
                raise UserError(f"{profiler_trace} is where -o puts the report")
    with fork_server.start_client(measuring.settings.threads, measuring.verbose) as client:
        progress.begin("Preparing the workload")
        with listing_reads() as inputs:
            calls = load_model(workloads)
        if profiler_trace:
            check_not_an_input(profiler_trace, inputs)
        workload = max(calls, key=_looked_up_elements)
        twins = [_in_the_other_layout(workload)] if options.details else []
        tasks = select([*calls, *twins], measuring)
        with claimed(report_path(output, workload.name), inputs) as files:
            results = planned(client, tasks, progress)
            outcome = collect(
                [results], files, partial(run_rounds, results), progress, goes_on=True
            )
            if outcome.is_interrupted:
                return outcome
            (unexplained,) = outcome.reports
            try:
                run_s = time.monotonic() - start
                report, profiles = _explained(client, results, calls, options, run_s, progress)
            except KeyboardInterrupt:
                return save([unexplained], files, is_interrupted=True)
            finally:
                progress.end_stage()
            outcome = save([report], files)
    return _with_trace(outcome, profiler_trace, profiles) if profiler_trace else outcome


def _with_trace(outcome: Outcome, path: Path, profiles: Profiles) -> Outcome:
    """An earlier trace is not replaced by an empty one."""
    if profiles.events:
        try:
            save_profiler_trace(path, profiles.events)
            return replace(outcome, saved=[*outcome.saved, path])
        except OSError as error:
            why = error.strerror
    elif any(case.status == "failed" for case in outcome.reports[0].cases):
        return outcome  # the failure is what the exit code must tell
    else:
        why = "no case was profiled"
    return replace(outcome, save_error=outcome.save_error or f"cannot write {path}: {why}")


def _looked_up_elements(workload: Workload) -> float:
    return float(max(Footprint(workload).looked_up_elements))


def _in_the_other_layout(workload: Workload) -> Workload:
    layout = "padded" if workload.layout == "vbe" else "vbe"
    name = swept_name(workload.name, {"layout": layout})
    return replace(workload, name=name, layout=layout, swept=(), part=None)


def _explained(
    client: Client,
    results: Results,
    calls: list[Workload],
    options: ExplainOptions,
    run_s: float,
    progress: Progress,
) -> tuple[Report, Profiles]:
    report, setbacks, details = results.report(is_complete=True), Setbacks(), options.details
    names = {call.name for call in calls}
    tasks = [planned.task for planned in results.tasks if planned.task.workload.name in names]
    heaviest = replace(max(calls, key=_looked_up_elements), job=None)  # it is sent to workers
    start = time.monotonic()
    seconds = math.inf if details else _SHARE_FOR_VBE * run_s
    deduplication = compare_deduplication(
        client, tasks, report, setbacks, progress, results.device, seconds=seconds, details=details
    )
    report = setbacks.applied_to(report)  # after each pass, so that the next skips what is wrong
    spent_s = _SHARE_FOR_VBE * run_s if details else time.monotonic() - start
    seconds = _SHARE_FOR_BOTH * run_s - spent_s
    models, tables = cost_tables(client, calls, tasks, report, setbacks, progress, seconds=seconds)
    report = setbacks.applied_to(report)
    profiles, keep_events = Profiles(), bool(options.profiler_trace)
    if details or keep_events:
        progress.advance("the profile", heaviest.name, 0)
        profiled = [task for task in tasks if task.workload.name == heaviest.name]
        profiles = profile_cases(client, profiled, report, setbacks, keep_events=keep_events)
        report = setbacks.applied_to(report)
    timed = {case.id for case in report.cases if case.is_timed}
    # A backend that a later pass found wrong loses what the earlier ones measured.
    wrong = {case.backend for case in report.cases if case.id in setbacks.wrong}
    explanation = Explanation(
        heaviest.name,
        profiles=profiles.by_case,
        tables=[table for table in tables if table.backend not in wrong],
        deduplication=[
            each
            for each in deduplication
            if case_id(each.workload, each.backend, each.phase) in timed
        ],
        cost_models=[model for model in models if model.backend not in wrong],
    )
    if details:
        report, explanation = _with_details(client, report, explanation, heaviest, setbacks)
    explanation = replace(explanation, findings=findings(report, explanation))
    return replace(report, explanation=explanation), profiles


def _with_details(
    client: Client, report: Report, explanation: Explanation, workload: Workload, setbacks: Setbacks
) -> tuple[Report, Explanation]:
    try:
        loads = client.call(report.settings.timeout_s, remote.survey.count_load, workload)
    except WorkerError as error:
        raise UserError(f"cannot count the load of {workload.name}: {error}") from None
    with setbacks.attempt([], "", RunNote.NO_BANDWIDTH):
        report = replace(report, limits=_measure_limits(client, workload, report.settings, loads))
    twin = _in_the_other_layout(workload)
    vbe, padded = (workload, twin) if workload.layout == "vbe" else (twin, workload)
    padding = padding_costs(report, vbe.name, padded.name)
    explanation = replace(explanation, twin=twin.name, loads=loads, padding=padding)
    return setbacks.applied_to(report), explanation


def _measure_limits(client: Client, workload: Workload, settings: Settings, loads: Loads) -> Limits:
    """Random rows are as wide as the workload's mean lookup."""
    lookups = [load.lookups or 1e-9 for load in loads.by_feature]
    widths = [row_bytes(workload, dim) for dim in workload.feature_dims]
    mean_width = round(statistics.fmean(widths, lookups))
    return client.call(settings.timeout_s, remote.bandwidth.measure_limits, settings, mean_width)
