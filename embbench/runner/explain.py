"""`explain`: run a workload in both layouts, then take it apart."""

import statistics
from dataclasses import replace
from pathlib import Path

from embbench.analysis.findings import findings, padding_costs
from embbench.errors import UserError, blaming
from embbench.launch import fork_server
from embbench.launch.client import Client, WorkerError
from embbench.report.explanation import Explanation, Limits, Loads
from embbench.report.records import Report, Settings
from embbench.report.writing import check_writable
from embbench.runner.deduplication import compare_deduplication
from embbench.runner.options import MeasureOptions
from embbench.runner.profiles import profile_cases, save_profiler_trace
from embbench.runner.progress import Progress
from embbench.runner.run import measure, scheduled
from embbench.runner.saving import Outcome, claimed, report_path, save
from embbench.runner.selection import select
from embbench.runner.table_times import time_tables
from embbench.sources.load import WorkloadOptions, check_spares_inputs, load_model
from embbench.system.privacy import scrub
from embbench.worker.messages import Job, Service
from embbench.workload.footprint import footprint
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_name
from embbench.workload.traffic import row_bytes

_PASSES = 3  # the run, its tables alone, and VBE against the repeated lookups


def explain(
    workloads: WorkloadOptions,
    measuring: MeasureOptions,
    output: str | None,
    profiler_trace: Path | None,
    progress: Progress,
) -> Outcome:
    check_spares_inputs("-o", output, workloads)
    check_spares_inputs("--trace", profiler_trace, workloads)
    if profiler_trace:
        with blaming("--trace"):
            check_writable(profiler_trace)
    with fork_server.start_client(measuring.settings.threads, verbose=measuring.verbose) as client:
        progress.begin("Preparing the workload")
        calls = load_model(workloads)
        workload = max(calls, key=_looked_up_elements)
        selection = select([*calls, _in_the_other_layout(workload)], measuring)
        with claimed(report_path(output, workload.name)) as files:
            results = scheduled(client, selection, progress, _PASSES)
            outcome = measure(client, results, files, progress)
            if outcome.is_interrupted:
                return outcome
            (report,) = outcome.reports
            unexplained = replace(report, complete=False)
            try:
                save([unexplained], files)
                jobs = [job for job in results.schedule.jobs if job.workload in calls]
                report = _explained(client, report, workload, jobs, profiler_trace, progress)
            except KeyboardInterrupt:
                return save([unexplained], files, is_interrupted=True)
            finally:
                progress.end_stage()
            return save([report], files)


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
    profiler_trace: Path | None,
    progress: Progress,
) -> Report:
    """`workload` is the heaviest of a model's, and `jobs` are of them all."""
    tables, table_warnings = time_tables(client, jobs, report, progress)
    deduplication, vbe_warnings = compare_deduplication(client, jobs, report, progress)
    progress.advance("the profile and the machine's bandwidth", workload.name, 0)
    own_jobs = [job for job in jobs if job.workload is workload]
    profiles = profile_cases(client, own_jobs, report, keep_events=profiler_trace is not None)
    warnings = [*table_warnings, *vbe_warnings, *profiles.warnings]
    try:
        loads = client.call(report.settings.timeout_s, Service.count_load, workload)
    except WorkerError as error:
        raise UserError(f"cannot count the load of {workload.name}: {error}") from None
    try:
        report = replace(report, limits=_measure_limits(client, workload, report.settings, loads))
    except WorkerError as error:
        warnings.append(scrub(f"The machine's bandwidth was not measured: {error}"))
    if profiler_trace:
        try:
            save_profiler_trace(profiler_trace, profiles.events)
            progress.say(f"Saved {profiler_trace}")
        except OSError as error:
            warnings.append(f"The trace was not saved: {error.strerror}")
    twin = _in_the_other_layout(workload)
    vbe, padded = (workload, twin) if workload.layout == "vbe" else (twin, workload)
    padding = padding_costs(report, vbe.name, padded.name)
    found = Explanation(
        workload.name, twin.name, loads, profiles.by_case, padding, [], tables, deduplication
    )
    found = replace(found, findings=findings(report, found))
    return replace(report, explanation=found, warnings=report.warnings + warnings)


def _measure_limits(client: Client, workload: Workload, settings: Settings, loads: Loads) -> Limits:
    """Random rows are as wide as the workload's mean lookup."""
    lookups = [load.lookups or 1e-9 for load in loads.by_feature]
    widths = [row_bytes(workload, dim) for dim in workload.feature_dims]
    mean_width = round(statistics.fmean(widths, lookups))
    return client.call(settings.timeout_s, Service.measure_limits, settings, mean_width)
