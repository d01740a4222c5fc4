"""Runs calls under torch's profiler."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

from embbench.backends.protocol import Region
from embbench.system import scratch
from embbench.worker.clocks.clock import Call, Clock
from embbench.worker.profile.attribution import CALL, REGION_PREFIX


def record_calls(
    clock: Clock, calls: Iterable[Call], regions: list[Region], device: torch.device
) -> list[dict[str, Any]]:
    """The trace's events. Regions are marked only now, so that a timed call never pays for them."""
    marked = [(holder, method, part) for holder, method, part in regions if hasattr(holder, method)]
    for holder, method, part in marked:
        vars(holder)[method] = record_function(REGION_PREFIX + part)(getattr(holder, method))
    try:
        with profile(activities=_activities(device)) as profiler:
            for call in calls:
                # The time is not used. The clock flushes the cache and waits for the GPU, as in a
                # timed call.
                clock.time(record_function(CALL)(call))
    finally:
        for holder, method, _ in marked:
            del vars(holder)[method]
    with scratch.folder() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text(errors="replace"))["traceEvents"]
    return [
        event
        for event in events
        if event.get("ph") in ("X", "s", "f") and event.get("cat") != "Trace"
    ]


def _activities(device: torch.device) -> list[ProfilerActivity]:
    # Without CUPTI, asking for CUDA gets a slow fallback that records no kernels either.
    if device.type == "cuda" and ProfilerActivity.CUDA in supported_activities():
        return [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    return [ProfilerActivity.CPU]
