"""`explain`: run a workload, then take it apart.

By default it finds each table's cost and whether VBE pays. Under --details it also runs the other
layout, profiles the heaviest call, counts its load and measures the machine's bandwidth.
"""

import json
import math
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench import exits
from embbench.analysis.findings import findings, padding_costs
from embbench.atomic import replacing
from embbench.commands.answers import Front
from embbench.commands.explain.deduplication import compare_deduplication
from embbench.commands.explain.table_costs import cost_tables
from embbench.commands.options import ExplainOptions
from embbench.commands.run import claimed, planned, select
from embbench.errors import UserError, blaming
from embbench.formats import TRACE_FORMAT
from embbench.launch.workers import Client, WorkerError, remote
from embbench.notes import RunNote
from embbench.report.records import Explanation, Report
from embbench.report.writing import check_not_an_input, check_writable
from embbench.runner.results import Results
from embbench.sources.load import load_model
from embbench.sources.options import WorkloadOptions
from embbench.workload.byte_counts import Footprint, row_bytes
from embbench.workload.repeats import RepeatFinder
from embbench.workload.shared import shared
from embbench.workload.spec import Workload
from embbench.workload.summary import NO_MODEL
from embbench.workload.sweeps import swept_name

# The two passes get these shares of the time that the run took, so that `explain` takes less than
# twice as long as `run`. What the first leaves goes to the second.
_SHARE_FOR_VBE = 0.35
_SHARE_FOR_BOTH = 0.6
Events = dict[str, list[dict[str, Any]]]  # by case id


def explain(front: Front, sources: WorkloadOptions, options: ExplainOptions, client: Client) -> int:
    start, trace = time.monotonic(), options.trace
    front.begin("Preparing the workload")
    calls = load_model(sources)
    if trace:
        with blaming("--trace"):
            check_not_an_input(trace, front.inputs)
            check_writable(trace, TRACE_FORMAT)
            if front.output and Path(front.output).resolve() == trace.resolve():
                raise UserError(f"{trace} is where -o puts the report")
    heaviest = max(calls, key=lambda call: max(Footprint(call).looked_up_elements))
    twins = [_in_the_other_layout(heaviest)] if options.details else []
    tasks = select([*calls, *twins], options)
    events: Events = {}
    with claimed(front, heaviest.name) as collector:
        results = planned(client, tasks)
        collector.collect([results], goes_on=True)
        run_s = time.monotonic() - start
        report, events = _explained(results, calls, heaviest, options, run_s, front)
        collector.save([report])
    code = collector.conclude()
    if trace and events:
        save_profiler_trace(trace, events)
        front.say(f"Saved {trace}")
    elif trace and code == exits.OK:
        raise UserError(f"cannot write {trace}: no case was profiled")
    return code


def _in_the_other_layout(workload: Workload) -> Workload:
    layout = "padded" if workload.layout == "vbe" else "vbe"
    name = swept_name(workload.name, {"layout": layout})
    return replace(workload, name=name, layout=layout, swept=(), part=NO_MODEL)


def _explained(
    results: Results,
    calls: list[Workload],
    heaviest: Workload,
    options: ExplainOptions,
    run_s: float,
    front: Front,
) -> tuple[Report, Events]:
    details, start = options.details, time.monotonic()
    seconds = math.inf if details else _SHARE_FOR_VBE * run_s
    repeats = RepeatFinder(calls)
    contests = compare_deduplication(repeats, results, front, seconds, details)

    spent_s = _SHARE_FOR_VBE * run_s if details else time.monotonic() - start
    models, tables = cost_tables(calls, results, front, _SHARE_FOR_BOTH * run_s - spent_s)

    profiles, events = {}, {}
    for each in results.tasks:
        if (details or options.trace) and each.task.workload.name == heaviest.name:
            for phase in each.timed_phases:
                case = each.task.case_id(phase)
                front.begin(f"Profiling {case}")
                with results.attempt([case], "under the profiler", RunNote.NOT_PROFILED, case=case):
                    profiled = each.profile(remote.profile, phase, bool(options.trace))
                    profiles[case], events[case] = profiled

    # What a later pass found wrong loses what the earlier ones measured.
    wrong = {case.backend for case in results.records("failed")}
    explanation = Explanation(
        heaviest.name,
        profiles=profiles,
        tables=[table for table in tables if table.backend not in wrong],
        deduplication=[contest for contest in contests if contest.backend not in wrong],
        vbe_savings=repeats.savings(calls),
        cost_models=[model for model in models if model.backend not in wrong],
    )
    if details:
        explanation = _with_details(explanation, heaviest, results)
    report = results.report(is_complete=True)
    explanation = replace(explanation, findings=findings(report, explanation))
    return replace(report, explanation=explanation), events


def _with_details(explanation: Explanation, workload: Workload, results: Results) -> Explanation:
    client, settings = results.client, results.blank.settings
    try:
        loads = client.call(
            settings.timeout_s, remote.survey.count_load, shared(workload.without_job())
        )
    except WorkerError as error:
        raise UserError(f"cannot count the load of {workload.name}: {error}") from None
    # Random rows are as wide as the workload's mean lookup.
    widths = [row_bytes(workload, dim) for dim in workload.feature_dims]
    width = round(statistics.fmean(widths, [load.lookups or 1e-9 for load in loads.by_feature]))
    with results.attempt([], "", RunNote.NO_BANDWIDTH):
        limits = client.call(settings.timeout_s, remote.machine.measure_limits, settings, width)
        results.blank = replace(results.blank, limits=limits)
    twin = _in_the_other_layout(workload)
    vbe, padded = (workload, twin) if workload.layout == "vbe" else (twin, workload)
    padding = list(padding_costs(results.report(), vbe.name, padded.name))
    return replace(explanation, twin=twin.name, loads=loads, padding=padding)


def save_profiler_trace(path: Path, events_by_case: Events) -> None:
    """One file for Perfetto, with each case's host and GPU as processes that start at time zero."""
    merged = []
    pids: dict[tuple[str, object], int] = {}
    for number, (case_id, events) in enumerate(events_by_case.items()):
        start = min(event["ts"] for event in events)
        for event in events:
            process = (case_id, event["pid"])
            if process not in pids:
                pid = pids[process] = len(pids) + 1
                is_gpu = event.get("cat", "").startswith(("kernel", "gpu_"))
                named = {"name": f"{case_id} (GPU)" if is_gpu else case_id}
                merged.append({"ph": "M", "name": "process_name", "pid": pid, "args": named})
            moved = event | {"pid": pids[process], "ts": round(event["ts"] - start, 3)}
            if isinstance(event.get("id"), int):  # arrows of different cases must not join
                moved["id"] += number << 32
            merged.append(moved)
    with replacing(path) as file:
        file.write(json.dumps({"format": TRACE_FORMAT, "traceEvents": merged}).encode())
