"""Runs calls under torch's profiler, and finds the shares of their time in its trace.

An aten operator inside another operator is charged to the one that called it:
generate_vbe_metadata's thousands of aten::mul are generate_vbe_metadata.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

from embbench.backends.protocol import Region
from embbench.lists import grouped
from embbench.report.records import OUTSIDE_KERNELS, OUTSIDE_OPERATORS, PARTS, Profile, Share
from embbench.system import scratch
from embbench.worker.clocks.clock import Call, Clock, added

CALL, REGION_PREFIX = "embbench:call", "embbench:part:"
Event = dict[str, Any]

_LISTED = 12
_PYTHON = "Python"  # what is charged where no operator is running
_ENOUGH_CALLS, _MOST_TRACES = 16, 4
_MOST_US_PER_EVENT = 10  # that the profiler may take to record one
_OF_A_LIBRARY = re.compile(r"(?!autograd::|torch::autograd::)\w+::")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
# The first that matches decides. FBGEMM's and the Triton backward kernels sum gradients and step in
# one.
_PART_BY_NAME = (
    ("lookup", r"l[rfx]u_cache_|linearize_cache_indices"),  # the UVM cache, which fetches the rows
    (
        "metadata",
        r"vbe_metadata|infos_metadata|linearize|transpose_embedding|RadixSort|RunLengthEncode",
    ),
    ("metadata", r"^(transpose|find_)\w*$"),
    ("bounds check", r"bounds_check"),
    ("host overhead", r"^autograd::|AccumulateGrad"),
    ("optimizer", r"backward_codegen|codegen_backward|grad_indice_weights|^(update|sum_)\w*$"),
    ("layout", r"(?i)reshape_vbe|LookupFunction|lookup_\w+_function|permute"),
    ("lookup", r"(?i)embedding_?bag|forward|nbit|index_?select|^pool\w*$"),
)


@dataclass
class _Frame:
    end: float
    owner: str = _PYTHON  # the operator that is charged
    region: str | None = None

    @property
    def key(self) -> tuple[str, str]:
        return _short(self.owner), part_of(self.owner, self.region)


class _Call:
    """One profiled call. Its times are by name and part."""

    def __init__(self, start: float, duration: float) -> None:
        self.start, self.host_end = start, start + duration
        self.duration = duration  # until its last kernel ends, if that is later
        self.host: dict[tuple[str, str], float] = defaultdict(float, {(_PYTHON, "other"): duration})
        self.device: dict[tuple[str, str], float] = defaultdict(float)
        self.events = Counter([_PYTHON])  # by the operator that they lie in


def record_calls(
    clock: Clock, calls: Iterable[Call], regions: list[Region], device: torch.device
) -> list[Event]:
    """The trace's events. Regions are marked only now, so that a timed call never pays for them."""
    marked = [(holder, method, part) for holder, method, part in regions if hasattr(holder, method)]
    for holder, method, part in marked:
        vars(holder)[method] = record_function(REGION_PREFIX + part)(getattr(holder, method))
    # Without CUPTI, asking for CUDA by name gets a slow fallback that records no kernels either.
    activities = supported_activities() if device.type == "cuda" else [ProfilerActivity.CPU]
    try:
        with profile(activities=activities) as profiler:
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


@cache
def part_of(name: str, region: str | None = None, default: str = "other") -> str:
    return region or next(
        (part for part, pattern in _PART_BY_NAME if re.search(pattern, name)), default
    )


def attribute(events: list[Event]) -> Profile:
    calls = _calls(events, keeps_aten=lambda caller: caller != _PYTHON)
    total = sum(call.duration for call in calls)
    host = added(item for call in calls for item in call.host.items())
    device = added(item for call in calls for item in call.device.items())
    host.pop((_PYTHON, "other"), None)
    parts = _parts(device or host, total)
    return Profile(len(calls), total / len(calls), parts, _top(host, total), _top(device, total))


def operator_times(record: Callable[[], list[Event]], call_us: float) -> dict[str, float]:
    """Divides the time of a call, as it was measured without the profiler, among its operators.

    On a GPU they are its kernels, whose times the profiler does not change. On a CPU it adds to
    each event, and the machine may have another speed now. So what the profiled calls took beyond
    `call_us` is first taken off their events, and the rest is scaled.
    """
    calls: list[_Call] = []
    for _ in range(_MOST_TRACES):
        if len(calls) < _ENOUGH_CALLS:
            # Autograd's nodes do not hide what they call, since a user's whole kernel may be one.
            calls += _calls(record(), keeps_aten=_OF_A_LIBRARY.match)
    if kernels := _undisturbed([call.device for call in calls]):
        return kernels | {OUTSIDE_KERNELS: max(0, call_us - sum(kernels.values()))}
    times = _undisturbed([call.host for call in calls])
    counts = {name: median(call.events[name] for call in calls) for name in times}
    event_us = (sum(times.values()) - call_us) / sum(counts.values())
    event_us = min(max(0, event_us), _MOST_US_PER_EVENT)
    times = {name: max(0, time - event_us * counts[name]) for name, time in times.items()}
    times[OUTSIDE_OPERATORS] = times.pop(_PYTHON)
    scale = call_us / sum(times.values())
    return {name: round(time * scale, 3) for name, time in times.items()}


def _undisturbed(by_call: list[dict[tuple[str, str], float]]) -> dict[str, float]:
    """By name, the lower quartile. On a busy machine, most long calls are interrupted somewhere."""
    by_name = [added((name, time) for (name, _), time in times.items()) for times in by_call]
    names = dict.fromkeys(name for times in by_name for name in times)
    quartile = len(by_name) // 4
    return {name: sorted(times.get(name, 0) for times in by_name)[quartile] for name in names}


def _calls(events: list[Event], keeps_aten: Callable[[str], object]) -> list[_Call]:
    """`keeps_aten` says whether an operator is charged for the aten operators that it calls."""
    spans = sorted(
        (event for event in events if event["ph"] == "X"),
        key=lambda event: (event["ts"], -event["dur"]),
    )
    by_launch = grouped((event for event in spans if event["cat"] in _DEVICE_WORK), _launch_of)
    # By thread, the frames that are open. On a GPU, backward runs in another thread.
    stacks: dict[object, list[_Frame]] = defaultdict(lambda: [_Frame(math.inf)])
    calls: list[_Call] = []
    for event in spans:
        name, kind, start, duration = event["name"], event["cat"], event["ts"], event["dur"]
        is_region = kind == "user_annotation" and name.startswith(REGION_PREFIX)
        if kind == "user_annotation" and name == CALL:
            calls.append(_Call(start, duration))
        is_in_call = calls and start < calls[-1].host_end
        if not (is_in_call and (is_region or kind in ("cpu_op", *_LAUNCHES))):
            continue
        call, stack = calls[-1], stacks[event["tid"]]
        while stack[-1].end <= start + 1e-3:
            stack.pop()
        parent = stack[-1]
        frame = _Frame(start + duration, parent.owner, parent.region)
        stack.append(frame)
        if is_region:
            frame.region = name.removeprefix(REGION_PREFIX)
        elif kind in _LAUNCHES:
            for kernel in by_launch.pop(_launch_of(event), ()):
                call.duration = max(call.duration, kernel["ts"] + kernel["dur"] - call.start)
                part = part_of(kernel["name"], frame.region, frame.key[1])
                call.device[_short(kernel["name"]), part] += kernel["dur"]
        elif not (name.startswith("aten::") and keeps_aten(parent.owner)):
            frame.owner = name
        call.events[_short(parent.owner)] += 1
        if frame.key != parent.key:
            call.host[frame.key] += duration
            call.host[parent.key] -= duration
    return calls


def _launch_of(event: Event) -> object:
    return event.get("args", {}).get("correlation")


@cache
def _short(name: str) -> str:
    """The name without a kernel's template arguments and signature."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    wrapped = re.search(r"CppNode<(?:\w+::)*(\w+)", name)
    return (
        f"{wrapped[1]} backward"
        if wrapped and not name.startswith("autograd::")
        else re.split(r"[<(]|: ", name)[0].strip()
    )


def _parts(times: dict[tuple[str, str], float], total: float) -> dict[str, float]:
    """What no operator accounts for is the host's: Python between operators, or on a GPU the time
    that it idles.
    """
    parts = dict.fromkeys(PARTS, 0.0)
    for (_, part), time in times.items():
        parts[part if part in parts else "other"] += max(0.0, time) / total
    parts["host overhead"] += max(0.0, 1 - sum(parts.values()))
    return {part: round(share, 4) for part, share in parts.items()}


def _top(times: dict[tuple[str, str], float], total: float) -> list[Share]:
    largest = sorted(times.items(), key=lambda item: -item[1])[:_LISTED]
    return [Share(name, part, round(time / total, 4)) for (name, part), time in largest if time > 0]
