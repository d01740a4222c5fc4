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


class Arguments(msgspec.Struct):
    dims: list[Any] | None = msgspec.field(name="Input Dims", default=None)
    types: list[str] = msgspec.field(name="Input type", default_factory=list)
    values: list[Any] = msgspec.field(name="Concrete Inputs", default_factory=list)


class Event(msgspec.Struct):
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments | None = None


class _Trace(msgspec.Struct):
    events: list[Event] = msgspec.field(name="traceEvents")


@dataclass(frozen=True)
class LookupEvent:
    event: Event
    inside: list[Event]  # FBGEMM's operators and annotations


@dataclass(frozen=True)
class Events:
    lookups: list[LookupEvent]
    backwards: list[Event]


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
    events = _decoded(text)
    lookups = [event for event in events if LOOKUP.fullmatch(event.name)]
    if not lookups:
        has_bags = any(event.name == "aten::embedding_bag" for event in events)
        why = "; embbench does not read its aten::embedding_bag calls" if has_bags else ""
        raise UserError(f"this Kineto trace holds no FBGEMM lookup on the host{why}")
    if not all(event.args and event.args.dims for event in lookups):
        raise UserError("this profile has no input shapes; record it with record_shapes=True")

    by_thread: dict[tuple[object, object], list[Event]] = defaultdict(list)
    for event in sorted(events, key=_start):
        if event.name.startswith("fbgemm::") or "tbe_fwd[" in event.name:
            by_thread[event.pid, event.tid].append(event)
    outermost: list[LookupEvent] = []
    nested: set[int] = set()  # an operator may dispatch to another of the same kind
    for event in sorted(lookups, key=_start):
        if id(event) not in nested:
            thread = by_thread[event.pid, event.tid]
            first = bisect_left(thread, event.ts, key=_start)
            last = bisect_right(thread, event.ts + event.dur, key=_start)
            inside = [other for other in thread[first:last] if other is not event]
            nested.update(id(other) for other in inside if other.ts < event.ts + event.dur)
            outermost.append(LookupEvent(event, inside))
    return Events(outermost, [event for event in events if BACKWARD.fullmatch(event.name)])


def _decoded(text: str) -> list[Event]:
    try:
        trace: _Trace | list[Event] = msgspec.json.decode(
            text, type=_Trace | list[Event], strict=False
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"this Kineto trace is damaged or cut off: {error}") from None
    return trace.events if isinstance(trace, _Trace) else trace


def _start(event: Event) -> float:
    return event.ts
