"""`explain`: run a workload in both layouts, then profile it and measure the machine's limits."""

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
from embbench.runner.options import MeasureOptions
from embbench.runner.profiles import profile_cases, save_profiler_trace
from embbench.runner.progress import Progress
from embbench.runner.run import measure, scheduled
from embbench.runner.saving import Outcome, claimed, report_path, save
from embbench.runner.selection import select
from embbench.sources.load import WorkloadOptions, check_spares_inputs, load_one
from embbench.system.privacy import scrub
from embbench.worker.messages import Job, Service
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_name
from embbench.workload.traffic import row_bytes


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
        workload = load_one(workloads)
        selection = select([workload, _in_the_other_layout(workload)], measuring)
        with claimed(report_path(output, workload.name)) as files:
            results = scheduled(client, selection, progress)
            outcome = measure(client, results, files, progress)
            if outcome.is_interrupted:
                return outcome
            (report,) = outcome.reports
            unexplained = replace(report, complete=False)
            try:
                save([unexplained], files)
                jobs = [job for job in results.schedule.jobs if job.workload is workload]
                report = _explained(client, report, jobs, profiler_trace, progress)
            except KeyboardInterrupt:
                return save([unexplained], files, is_interrupted=True)
            return save([report], files)


def _in_the_other_layout(workload: Workload) -> Workload:
    layout = "padded" if workload.layout == "vbe" else "vbe"
    return replace(workload, name=swept_name(workload.name, {"layout": layout}), layout=layout)


def _explained(
    client: Client, report: Report, jobs: list[Job], profiler_trace: Path | None, progress: Progress
) -> Report:
    progress.say("Profiling, and measuring the machine's bandwidth")
    workload = jobs[0].workload
    profiles = profile_cases(client, jobs, report, keep_events=profiler_trace is not None)
    warnings = list(profiles.warnings)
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
    found = Explanation(workload.name, twin.name, loads, profiles.by_case, padding)
    found = replace(found, findings=findings(report, found))
    return replace(report, explanation=found, warnings=report.warnings + warnings)


def _measure_limits(client: Client, workload: Workload, settings: Settings, loads: Loads) -> Limits:
    """Random rows are as wide as the workload's mean lookup."""
    lookups = [load.lookups or 1e-9 for load in loads.by_feature]
    widths = [row_bytes(workload, dim) for dim in workload.feature_dims]
    mean_width = round(statistics.fmean(widths, lookups))
    return client.call(settings.timeout_s, Service.measure_limits, settings, mean_width)
