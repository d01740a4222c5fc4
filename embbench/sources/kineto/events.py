"""Finds FBGEMM's lookups among a trace's events, each with the events inside it.

torch writes a file for each rank and each profiling cycle, and those of one job are one profile.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from embbench.errors import UserError, blaming
from embbench.lists import grouped
from embbench.sources.entries import Source, joined_by_job, rank_in_path
from embbench.textfile import content_suffix

LOOKUP = re.compile(
    r"fbgemm::(?P<module>split|dense|int_nbit_split|ssd)_embedding_codegen_lookup_"
    r"(?:(?P<optimizer>\w+?)_)?function(?:_cpu|_pt2)?"
)
BACKWARD = re.compile(r"torch::autograd::CppNode<.*LookupFunction_(?P<optimizer>\w+?)_Op\w*>")
_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_START = attrgetter("ts")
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
    inside: list[Event]  # FBGEMM's operators
    before: list[Event]  # those since its thread's last lookup, such as its bounds check
    step: int | None  # None where the profiler had no schedule, and so marked no steps
    next_backward: int | None  # which of the file's backward events is the first to follow

    @property
    def has_autograd(self) -> bool:
        """The profiler numbers the operators that autograd sees, so none under no_grad."""
        events = (self.event, *self.inside)
        return any(event.args and event.args.sequence_number >= 0 for event in events)


@dataclass(frozen=True)
class ProfileFile:
    path: Path
    lookups: list[LookupEvent]
    backwards: list[Event]
    rank: int
    world_size: int  # 0 where the file does not say

    def can_continue(self, other: "ProfileFile") -> bool:
        """Whether the two can be cycles of one rank. Every cycle numbers its steps."""
        steps, others = ({lookup.step for lookup in file.lookups} for file in (self, other))
        return None not in steps | others and steps.isdisjoint(others)


def is_trace(text: str) -> bool:
    """The profiler's object, or the bare list of events that its older releases wrote.

    An execution trace, which has nodes, counts too, so that its refusal can say what to give.
    """
    if re.match(r"\s*\[\s*{", text):
        return '"ph"' in text[:4096]
    has_nodes = '"schema"' in text[:4096] and '"nodes"' in text[:4096]
    return bool(re.match(r"\s*{", text)) and (has_nodes or '"traceEvents"' in text)


def _read(path: Path, text: str) -> ProfileFile:
    try:
        trace = msgspec.json.decode(text, type=_Trace | list[Event], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(
            f"it is damaged, cut off or an execution trace ({error}); give the Kineto trace that "
            "the profiler's export_chrome_trace writes"
        ) from None
    trace = trace if isinstance(trace, _Trace) else _Trace(trace)
    # A GPU's timeline repeats the host's annotations, at the times when their kernels ran.
    events = [event for event in trace.events if not event.cat.startswith("gpu_")]
    events.sort(key=lambda event: (event.ts, -event.dur))  # so each comes before those inside it
    backwards = [event for event in events if BACKWARD.fullmatch(event.name)]
    steps = [event for event in events if _STEP.fullmatch(event.name)]
    threads = grouped(events, attrgetter("pid", "tid"))
    lookups = [found for each in threads.values() for found in _lookups(each, steps, backwards)]
    lookups.sort(key=lambda lookup: lookup.event.ts)
    job = trace.distributed
    rank = _rank_in_name(path) if job.rank is None else job.rank
    return ProfileFile(path, lookups, backwards, rank or 0, job.world_size)


def _lookups(thread: list[Event], steps: list[Event], backwards: list[Event]) -> list[LookupEvent]:
    """Leaves out the lookups that activation checkpointing repeats during backward.

    Those of its reentrant kind stay, since only the repeat has gradients.
    """
    lookups: list[LookupEvent] = []
    before: list[Event] = []
    lookup_end = node_end = -math.inf
    for event in thread:
        if event.name.startswith(_BACKWARD_NODE) and "CheckpointFunction" not in event.name:
            node_end = event.ts + event.dur
        elif not event.name.startswith("fbgemm::"):
            continue
        elif event.ts < lookup_end:
            lookups[-1].inside.append(event)
        elif LOOKUP.fullmatch(event.name) and event.ts >= node_end:
            if not (event.args and event.args.dims):
                raise UserError("it has no input shapes; record it with record_shapes=True")
            passed = bisect_right(backwards, event.ts, key=_START)
            next_backward = passed if passed < len(backwards) else None
            lookups.append(LookupEvent(event, [], before, _step_at(event.ts, steps), next_backward))
            before, lookup_end = [], event.ts + event.dur
        else:
            before.append(event)
    return lookups


def _step_at(time: float, steps: list[Event]) -> int | None:
    """A step lasts until the next one starts, in every thread."""
    if not steps:
        return None
    started = bisect_right(steps, time, key=_START)
    number = int(steps[max(0, started - 1)].name.partition("#")[2])
    return number if started else max(0, number - 1)


def takes_several(source: Source) -> bool:
    if source.path.is_dir():
        return any(map(_is_profile, _json_in(source.path)))
    return len(source.paths) > 1 and _is_profile(source.path)


def files_by_rank(source: Source) -> dict[int, list[ProfileFile]]:
    """Each rank's files that hold a lookup, in the order of their steps. An idle rank has none."""
    paths: Sequence[Path] = source.paths
    if source.path.is_dir():
        # A file that is named as a trace is read whatever it holds, so that damage is not missed.
        paths = [
            path for path in _json_in(source.path) if ".trace." in path.name or _is_profile(path)
        ]
    by_rank: dict[int, list[ProfileFile]] = defaultdict(list)
    for path in paths:
        with source.blaming(path):
            file = _read(path, source.of_file(path).text)
        by_rank[file.rank] += [file] if file.lookups else []
    if not any(by_rank.values()):
        raise UserError(
            "it holds no FBGEMM lookup on the host, and aten::embedding_bag is not read"
        )
    for cycles in by_rank.values():
        for first, second in combinations(cycles, 2):
            if not first.can_continue(second):
                raise UserError(
                    f"{first.path.name} and {second.path.name} cannot be joined into one profile, "
                    "as their steps repeat or have no numbers. If they come from different "
                    "ranks, name them like rank0.json. If they come from different jobs, give "
                    "each as its own WORKLOAD"
                )
        cycles.sort(key=lambda file: file.lookups[0].step or 0)
    return dict(sorted(by_rank.items()))


def of_one_profile(sources: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The WORKLOAD arguments, with the ranks and cycles of a profile put together."""
    names = [source[0] for source in sources if _is_json(Path(source[0]))]
    files = {}
    for name in names if len(names) > 1 else ():
        with suppress(UserError):  # its own reader says what is wrong with it
            if is_trace(text := Source((Path(name),)).text):
                files[name] = _read(Path(name), text)

    def processes(file: ProfileFile) -> set[int | str]:
        return {lookup.event.pid for lookup in file.lookups}

    def belong_together(group: list[str]) -> bool:
        return all(
            first.rank != second.rank
            or (first.can_continue(second) and processes(first) == processes(second))
            for first, second in combinations([files[name] for name in group], 2)
        )

    def without_numbers(name: str) -> tuple[Path, str]:
        return Path(name).parent, re.sub(r"\d+", "", Path(name).name)

    return joined_by_job(sources, list(files), belong_together, without_numbers)


def _rank_in_name(path: Path) -> int | None:
    """A bare number, as in 4.json, is as likely to be a cycle's last step."""
    return None if path.name.partition(".")[0].isdecimal() else rank_in_path(path)


def _is_json(path: Path) -> bool:
    return content_suffix(path) == ".json" and path.is_file()


def _json_in(folder: Path) -> list[Path]:
    of_ranks = [path for path in folder.glob("*/*") if _rank_in_name(path) is not None]
    paths = [*folder.glob("*"), *of_ranks]
    return sorted(path for path in paths if _is_json(path) and not path.name.startswith("."))


def _is_profile(path: Path) -> bool:
    with blaming(path.name):
        return _is_json(path) and is_trace(Source((path,)).text)
