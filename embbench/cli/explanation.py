"""The steps that turn a finished run into an explanation."""

from dataclasses import replace
from pathlib import Path

from embbench.analysis.findings import findings, padding_costs
from embbench.cli.output import say
from embbench.errors import UserError
from embbench.launch.fork_server import Server
from embbench.launch.workers import WorkerError
from embbench.report.explanation import Explanation
from embbench.report.records import Report
from embbench.runner.explaining import measure_limits, profile_cases, save_trace
from embbench.runner.results import Results
from embbench.system.privacy import scrub
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_name


def twin_of(workload: Workload) -> Workload:
    layout = "padded" if workload.layout == "vbe" else "vbe"
    return replace(workload, name=swept_name(workload.name, {"layout": layout}), layout=layout)


def explain(
    workload: Workload,
    twin: Workload,
    trace: Path | None,
    server: Server,
    results: Results,
    report: Report,
) -> Report:
    say("Profiling, and measuring the machine's bandwidth")
    jobs = [job for job in results.plan.jobs if job.workload.name == workload.name]
    passes = profile_cases(server, jobs, report, keep_events=trace is not None)
    try:
        loads = server.call(report.settings.timeout_s, "count_load", workload)
    except WorkerError as error:
        raise UserError(f"cannot count the load of {workload.name}: {error}") from None
    try:
        report = replace(report, limits=measure_limits(server, workload, report.settings, loads))
    except WorkerError as error:
        passes.warnings.append(scrub(f"The machine's bandwidth was not measured: {error}"))
    if trace:
        try:
            save_trace(trace, passes.events)
            say(f"Saved {trace}")
        except OSError as error:
            passes.warnings.append(f"The trace was not saved: {error.strerror}")
    vbe, padded = (workload, twin) if workload.layout == "vbe" else (twin, workload)
    found = Explanation(
        workload.name,
        twin.name,
        loads,
        passes.profiles,
        padding_costs(report, vbe.name, padded.name),
    )
    found = replace(found, findings=findings(report, found))
    return replace(report, explanation=found, warnings=report.warnings + passes.warnings)
