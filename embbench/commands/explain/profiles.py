"""Profiles timed cases, each in a fresh process, and saves the profiler's events."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embbench.atomic import replacing
from embbench.commands.explain.setbacks import Setbacks
from embbench.errors import UserError
from embbench.formats import TRACE_FORMAT
from embbench.launch.fork_server import Client
from embbench.launch.workers import remote
from embbench.notes.results import RunNote
from embbench.report.explanation import Profile
from embbench.report.records import Report
from embbench.worker.messages import Task

# The profiler keeps every operator, and FBGEMM's CPU VBE calls several for each bag.
_LONGEST_PROFILED_CPU_CALL_US = 1e6
_IMPORTED_BY_THE_PROFILER = "torch._inductor"  # which takes a second

Event = dict[str, Any]


@dataclass
class Profiles:
    by_case: dict[str, Profile] = field(default_factory=dict)
    events: dict[str, list[Event]] = field(default_factory=dict)


def profile_cases(
    client: Client, tasks: list[Task], report: Report, setbacks: Setbacks, *, keep_events: bool
) -> Profiles:
    profiles = Profiles()
    if report.settings.device == "cpu":
        client.server.preload(_IMPORTED_BY_THE_PROFILER)
    times_us = {case.id: case.median_us or 0 for case in report.cases if case.is_timed}
    for task in tasks:
        timed = [phase for phase in task.phases if task.case_id(phase) in times_us]
        longest_us = max((times_us[task.case_id(phase)] for phase in timed), default=0)
        for phase in timed:
            case_id = task.case_id(phase)
            with setbacks.attempt(
                [case_id], "under the profiler", RunNote.NOT_PROFILED, case=case_id
            ):
                if report.settings.device == "cpu" and longest_us > _LONGEST_PROFILED_CPU_CALL_US:
                    raise UserError(
                        "a call takes over a second, and its trace might not fit in memory; use "
                        "smaller batches"
                    )
                profiles.by_case[case_id], profiles.events[case_id] = client.call(
                    task.settings.timeout_s, remote.profile, task, phase, keep_events
                )
    return profiles


def save_profiler_trace(path: Path, events_by_case: dict[str, list[Event]]) -> None:
    """One file for Perfetto, with each case's host and GPU as processes that start at time zero."""
    merged: list[Event] = []
    pids: dict[tuple[str, object], int] = {}
    for number, (case_id, events) in enumerate(events_by_case.items()):
        start = min(event["ts"] for event in events)
        for event in events:
            process = (case_id, event["pid"])
            if process not in pids:
                pids[process] = len(pids) + 1
                merged.append(_process_name(pids[process], case_id, event))
            moved = event | {"pid": pids[process], "ts": round(event["ts"] - start, 3)}
            if isinstance(event.get("id"), int):  # arrows of different cases must not join
                moved["id"] += number << 32
            merged.append(moved)
    with replacing(path) as file:
        file.write(json.dumps({"format": TRACE_FORMAT, "traceEvents": merged}).encode())


def _process_name(pid: int, case_id: str, first_event: Event) -> Event:
    is_gpu = first_event.get("cat", "").startswith(("kernel", "gpu_"))
    name = f"{case_id} (GPU)" if is_gpu else case_id
    return {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
