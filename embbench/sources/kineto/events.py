"""Finds FBGEMM's lookups among a trace's events, each with the events inside it."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec

from embbench.errors import UserError

LOOKUP = re.compile(
    r"fbgemm::(?P<module>split|dense|int_nbit_split|ssd)_embedding_codegen_lookup_"
    r"(?:(?P<optimizer>\w+?)_)?function(?:_cpu|_pt2)?"
)
BACKWARD = re.compile(r"torch::autograd::CppNode<.*LookupFunction_(?P<optimizer>\w+?)_Op\w*>")
_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_STEP = re.compile(r"ProfilerStep#(\d{1,15})")


class Arguments(msgspec.Struct):
    dims: list[Any] | None = msgspec.field(name="Input Dims", default=None)
    types: list[str] = msgspec.field(name="Input type", default_factory=list)
    values: list[Any] = msgspec.field(name="Concrete Inputs", default_factory=list)
    sequence_number: int = msgspec.field(name="Sequence number", default=-1)


class Event(msgspec.Struct):
    name: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments | None = None


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int = 0


class _Trace(msgspec.Struct):
    events: list[Event] = msgspec.field(name="traceEvents")
    distributed: _Distributed = msgspec.field(name="distributedInfo", default_factory=_Distributed)


@dataclass(frozen=True)
class LookupEvent:
    event: Event
    inside: list[Event]  # FBGEMM's operators and annotations
    before: list[Event]  # those since its thread's last lookup, such as its bounds check
    step: int | None  # None where the profiler had no schedule, and so marked no steps
    next_backward: int | None  # which of the file's backward events is the first to follow

    @property
    def has_autograd(self) -> bool:
        """The profiler numbers the operators that autograd sees, so none under no_grad."""
        events = (self.event, *self.inside)
        return any(event.args and event.args.sequence_number >= 0 for event in events)


@dataclass(frozen=True)
class Events:
    lookups: list[LookupEvent]
    backwards: list[Event]
    rank: int | None
    world_size: int  # 0 where the file does not say
    has_embedding_bag: bool


def is_trace(text: str) -> bool:
    """The profiler's object, or the bare list of events that its older releases wrote."""
    if re.match(r"\s*\[\s*{", text):
        return '"ph"' in text[:4096]
    return bool(re.match(r"\s*{", text)) and '"traceEvents"' in text


def is_execution_trace(text: str) -> bool:
    return bool(re.match(r"\s*{", text)) and '"schema"' in text[:4096] and '"nodes"' in text[:4096]


def read_events(text: str) -> Events:
    if is_execution_trace(text):
        raise UserError(
            "it is a PyTorch execution trace, which embbench does not read; "
            "give the Kineto trace that the profiler's export_chrome_trace writes"
        )
    trace = _decoded(text)
    # A GPU's timeline repeats the host's annotations, at the times when their kernels ran.
    events = sorted(
        (event for event in trace.events if not event.cat.startswith("gpu_")), key=_start
    )
    lookups = _first_lookups(events)
    if not all(event.args and event.args.dims for event in lookups):
        raise UserError("this profile has no input shapes; record it with record_shapes=True")

    by_thread: dict[tuple[object, object], list[Event]] = defaultdict(list)
    for event in events:
        if event.name.startswith("fbgemm::") or "tbe_fwd[" in event.name:
            by_thread[event.pid, event.tid].append(event)
    backwards = [event for event in events if BACKWARD.fullmatch(event.name)]
    steps = [event for event in events if _STEP.fullmatch(event.name)]
    outermost: list[LookupEvent] = []
    nested: set[int] = set()  # an operator may dispatch to another of the same kind
    ends: dict[tuple[object, object], int] = {}  # in each thread, of the last lookup
    for event in lookups:
        if id(event) not in nested:
            thread = by_thread[event.pid, event.tid]
            first = bisect_left(thread, event.ts, key=_start)
            last = bisect_right(thread, event.ts + event.dur, key=_start)
            inside = [other for other in thread[first:last] if other is not event]
            nested.update(id(other) for other in inside if other.ts < event.ts + event.dur)
            passed = bisect_right(backwards, event.ts, key=_start)
            next_backward = passed if passed < len(backwards) else None
            before = thread[ends.get((event.pid, event.tid), 0) : first]
            ends[event.pid, event.tid] = bisect_left(thread, event.ts + event.dur, key=_start)
            step = _step_at(event.ts, steps)
            outermost.append(LookupEvent(event, inside, before, step, next_backward))
    has_embedding_bag = any(event.name == "aten::embedding_bag" for event in events)
    job = trace.distributed
    return Events(outermost, backwards, job.rank, job.world_size, has_embedding_bag)


def _first_lookups(events: list[Event]) -> list[Event]:
    """Leaves out the lookups that activation checkpointing repeats during backward.

    Those of its reentrant kind stay, since only the repeat has gradients.
    """
    lookups = []
    node_ends: dict[tuple[object, object], float] = {}  # in each thread, of the last backward node
    for event in events:
        thread = event.pid, event.tid
        if event.name.startswith(_BACKWARD_NODE) and "CheckpointFunction" not in event.name:
            node_ends[thread] = event.ts + event.dur
        elif LOOKUP.fullmatch(event.name) and event.ts >= node_ends.get(thread, event.ts):
            lookups.append(event)
    return lookups


def _step_at(time: float, steps: list[Event]) -> int | None:
    """A step lasts until the next one starts, in every thread."""
    if not steps:
        return None
    started = bisect_right(steps, time, key=_start)
    number = int(steps[max(0, started - 1)].name.partition("#")[2])
    return number if started else max(0, number - 1)


def _decoded(text: str) -> _Trace:
    try:
        trace: _Trace | list[Event] = msgspec.json.decode(
            text, type=_Trace | list[Event], strict=False
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"this Kineto trace is damaged or cut off: {error}") from None
    return trace if isinstance(trace, _Trace) else _Trace(trace)


def _start(event: Event) -> float:
    return event.ts
