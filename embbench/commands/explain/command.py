"""`explain`: run a workload in both layouts, then take it apart."""

import statistics
from dataclasses import replace
from pathlib import Path

from embbench.analysis.findings import findings, padding_costs
from embbench.commands.explain.deduplication import compare_deduplication
from embbench.commands.explain.profiles import Profiles, profile_cases, save_profiler_trace
from embbench.commands.explain.setbacks import Setbacks
from embbench.commands.explain.table_times import time_tables
from embbench.commands.options import ExplainOptions
from embbench.commands.run import measure, scheduled
from embbench.commands.saving import Outcome, claimed, report_path, save
from embbench.commands.selection import select
from embbench.errors import UserError, blaming
from embbench.formats import TRACE_FORMAT
from embbench.launch import fork_server
from embbench.launch.client import Client, WorkerError
from embbench.notes.results import RunNote
from embbench.report.explanation import Explanation, Limits, Loads
from embbench.report.records import Report
from embbench.report.settings import Settings
from embbench.report.writing import check_not_an_input, check_writable
from embbench.runner.progress import Progress
from embbench.sources.load import WorkloadOptions, load_model
from embbench.textfile import listing_reads
from embbench.worker.messages import Job, Service, case_id
from embbench.workload.footprint import footprint
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_name
from embbench.workload.traffic import row_bytes


def explain(
    workloads: WorkloadOptions, options: ExplainOptions, output: str | None, progress: Progress
) -> Outcome:
    measuring, profiler_trace = options.measuring, options.profiler_trace
    if profiler_trace:
        with blaming("--trace"):
            check_writable(profiler_trace, TRACE_FORMAT)
            if output and Path(output).resolve() == profiler_trace.resolve():
                raise UserError(f"{profiler_trace} is where -o puts the report")
    with fork_server.start_client(measuring.settings.threads, verbose=measuring.verbose) as client:
        progress.begin("Preparing the workload")
        with listing_reads() as inputs:
            calls = load_model(workloads)
        if profiler_trace:
            check_not_an_input(profiler_trace, inputs)
        workload = max(calls, key=_looked_up_elements)
        twin = _in_the_other_layout(workload)
        selection = select([*calls, twin], measuring)
        workload = replace(workload, job=None)  # it is sent to workers
        with claimed(report_path(output, workload.name), inputs) as files:
            results = scheduled(client, selection, progress)
            outcome = measure(client, results, files, progress)
            if outcome.is_interrupted:
                return outcome
            (report,) = outcome.reports
            unexplained = replace(report, complete=False)
            try:
                save([unexplained], files)
                jobs = [job for job in results.schedule.jobs if job.workload.name != twin.name]
                report, profiles = _explained(
                    client, report, workload, jobs, bool(profiler_trace), progress
                )
            except KeyboardInterrupt:
                return save([unexplained], files, is_interrupted=True)
            finally:
                progress.end_stage()
            outcome = save([report], files)
    if profiler_trace:
        try:
            save_profiler_trace(profiler_trace, profiles.events)
            return replace(outcome, saved=[*outcome.saved, profiler_trace])
        except OSError as error:
            return replace(outcome, save_error=f"cannot write {profiler_trace}: {error.strerror}")
    return outcome


def _looked_up_elements(workload: Workload) -> int:
    lookups = footprint(workload).lookups
    return sum(count * dim for count, dim in zip(lookups, workload.feature_dims, strict=True))


def _in_the_other_layout(workload: Workload) -> Workload:
    layout = "padded" if workload.layout == "vbe" else "vbe"
    name = swept_name(workload.name, {"layout": layout})
    return replace(workload, name=name, layout=layout, swept=(), part=None)


def _explained(
    client: Client,
    report: Report,
    workload: Workload,
    jobs: list[Job],
    keep_events: bool,
    progress: Progress,
) -> tuple[Report, Profiles]:
    """`workload` is the heaviest of a model's, and `jobs` are of them all."""
    setbacks = Setbacks()
    tables = time_tables(client, jobs, report, setbacks, progress)
    report = setbacks.applied_to(report)  # after each pass, so that the next skips what is wrong
    deduplication = compare_deduplication(client, jobs, report, setbacks, progress)
    report = setbacks.applied_to(report)
    progress.advance("the profile and the machine's bandwidth", workload.name, 0)
    own_jobs = [job for job in jobs if job.workload.name == workload.name]
    profiles = profile_cases(client, own_jobs, report, setbacks, keep_events=keep_events)
    try:
        loads = client.call(report.settings.timeout_s, Service.count_load, workload)
    except WorkerError as error:
        raise UserError(f"cannot count the load of {workload.name}: {error}") from None
    with setbacks.attempt([], "", RunNote.NO_BANDWIDTH):
        report = replace(report, limits=_measure_limits(client, workload, report.settings, loads))
    report = setbacks.applied_to(report)
    timed = {case.id for case in report.cases if case.is_timed}
    tables = [time for time in tables if case_id(time.workload, time.backend, time.phase) in timed]
    deduplication = [
        each for each in deduplication if case_id(each.workload, each.backend, each.phase) in timed
    ]
    twin = _in_the_other_layout(workload)
    vbe, padded = (workload, twin) if workload.layout == "vbe" else (twin, workload)
    padding = padding_costs(report, vbe.name, padded.name)
    explanation = Explanation(
        workload.name, twin.name, loads, profiles.by_case, padding, [], tables, deduplication
    )
    explanation = replace(explanation, findings=findings(report, explanation))
    return replace(report, explanation=explanation), profiles


def _measure_limits(client: Client, workload: Workload, settings: Settings, loads: Loads) -> Limits:
    """Random rows are as wide as the workload's mean lookup."""
    lookups = [load.lookups or 1e-9 for load in loads.by_feature]
    widths = [row_bytes(workload, dim) for dim in workload.feature_dims]
    mean_width = round(statistics.fmean(widths, lookups))
    return client.call(settings.timeout_s, Service.measure_limits, settings, mean_width)
