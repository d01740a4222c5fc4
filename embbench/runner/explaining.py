"""The passes that `explain` makes after the timing, each in a process of its own."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embbench.atomic import replacing
from embbench.errors import UserError
from embbench.launch.fork_server import Server
from embbench.launch.workers import WorkerError
from embbench.report.explanation import Limits, Loads, Profile
from embbench.report.records import Case, Report, Settings
from embbench.system.privacy import scrub
from embbench.worker.messages import Job, Profiled
from embbench.workload.spec import Workload
from embbench.workload.traffic import row_bytes

# The profiler keeps every operator, and FBGEMM's CPU VBE calls several for each bag.
_LONGEST_PROFILED_CPU_CALL_US = 1e6


@dataclass
class Passes:
    profiles: dict[str, Profile] = field(default_factory=dict)
    events: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def profile_cases(server: Server, jobs: list[Job], report: Report, *, keep_events: bool) -> Passes:
    passes, timed = Passes(), {case.id: case for case in report.cases if case.is_timed}
    wanted = [(job, phase) for job in jobs for phase in job.phases if job.case_id(phase) in timed]
    for job, phase in wanted:
        case = timed[job.case_id(phase)]
        try:
            profiled = _profile(server, replace(job, phases=(phase,)), case, report, keep_events)
            passes.profiles[case.id], passes.events[case.id] = profiled.profile, profiled.events
        except (WorkerError, UserError) as error:
            passes.warnings.append(scrub(f"{case.id} was not profiled: {error}"))
    return passes


def _profile(server: Server, job: Job, case: Case, report: Report, keep_events: bool) -> Profiled:
    siblings = (
        one for one in report.cases if (one.workload, one.backend) == (case.workload, case.backend)
    )
    if job.settings.device == "cpu" and any(
        (one.median_us or 0) > _LONGEST_PROFILED_CPU_CALL_US for one in siblings
    ):
        raise UserError(
            "a call takes over a second, and its trace might not fit in memory; use smaller batches"
        )
    with server.worker(job.settings.timeout_s) as worker:
        worker.call("open", job)
        worker.call("verify", case.phase, 1)
        profiled: Profiled = worker.call("profile", keep_events)
    return profiled


def measure_limits(server: Server, workload: Workload, settings: Settings, loads: Loads) -> Limits:
    """Random rows are as wide as the workload's mean lookup."""
    lookups = [load.lookups or 1e-9 for load in loads.by_feature]
    widths = (
        row_bytes(workload, dim) * count
        for dim, count in zip(workload.feature_dims, lookups, strict=True)
    )
    limits: Limits = server.call(
        settings.timeout_s, "measure_limits", settings, round(sum(widths) / sum(lookups))
    )
    return limits


def save_trace(path: Path, events_by_case: dict[str, list[dict[str, Any]]]) -> None:
    """One file for Perfetto, with each case's host, and its GPU, as processes that start at time zero."""
    merged: list[dict[str, Any]] = []
    processes: dict[tuple[str, object], int] = {}
    for number, (case_id, events) in enumerate(events_by_case.items()):
        start = min(event["ts"] for event in events)
        for event in events:
            if (case_id, event["pid"]) not in processes:
                processes[case_id, event["pid"]] = len(processes) + 1
                name = case_id + " (GPU)" * event.get("cat", "").startswith(("kernel", "gpu_"))
                merged.append(
                    {
                        "ph": "M",
                        "name": "process_name",
                        "pid": len(processes),
                        "args": {"name": name},
                    }
                )
            flow = {"id": event["id"] + (number << 32)} if isinstance(event.get("id"), int) else {}
            merged.append(
                event
                | flow
                | {"pid": processes[case_id, event["pid"]], "ts": round(event["ts"] - start, 3)}
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": merged}).encode())
