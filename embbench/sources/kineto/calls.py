"""FBGEMM's lookups among a trace's events, and what their recorded inputs say of each call.

torch writes a file for each rank and each profiling cycle, and those of one job are one profile.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from embbench.errors import UserError, blaming
from embbench.lists import grouped, listed
from embbench.notes import InputNote, Note
from embbench.sources.entries import Source, joined_by_job, rank_in_path
from embbench.sources.fbgemm_settings import (
    DENSE_MODULE,
    OUTPUT_DTYPES,
    Settings,
    optimizer_settings,
    substitute_notes,
)
from embbench.textfile import content_suffix
from embbench.workload.spec import BOUNDS_CHECK_MODES, POOLINGS, Fields

LOOKUP = re.compile(
    r"fbgemm::(?P<module>split|dense|int_nbit_split|ssd)_embedding_codegen_lookup_"
    r"(?:(?P<optimizer>\w+?)_)?function(?:_cpu|_pt2)?"
)
BACKWARD = re.compile(r"torch::autograd::CppNode<.*LookupFunction_(?P<optimizer>\w+?)_Op\w*>")
_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_START = attrgetter("ts")
_STEP = re.compile(r"ProfilerStep#(\d{1,15})")

_FLOATS = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
_QUANTISED = ("int2", "int4", "int8", "fp16", "fp32", "fp8")  # as their max_D arguments follow
_POOLINGS: dict[int | None, str] = dict(enumerate(POOLINGS))
_FP8_MAX_DIM = 15  # the position of fp8's max_D, counted from D_offsets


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


@dataclass(frozen=True)
class KernelSettings:
    """What is the same in every call of a module. None is what the trace does not say."""

    kind: str  # nbit, dense, or the name of the optimizer
    features: int
    weight_elements: int  # bytes, in the inference module
    total_dim: int | None
    max_dim: int | None
    fields: tuple[tuple[str, Any], ...]  # of its workload
    notes: tuple[Note, ...]  # on what no workload can reproduce


@dataclass(frozen=True, eq=False)
class Call:
    lookup: LookupEvent
    kernel: KernelSettings
    bags: int
    bag_size: float
    is_vbe: bool
    ranks: int | None
    most_bags: int | None  # in one feature
    gradient_width: int | None  # the sum of the dims, where the lookup does not say it


@dataclass(frozen=True)
class _Input:
    dims: Any
    type: str | None
    value: Any

    @property
    def length(self) -> int:
        return int(self.dims[0]) if len(self.dims) == 1 else 0

    @property
    def number(self) -> int | None:
        """Releases before torch 2.1 recorded no values."""
        return int(self.value) if str(self.value).isdecimal() else None

    @property
    def numbers(self) -> list[float]:
        """Of a list, such as [0., 0.5] or [True, False]."""
        text = str(self.value or "").replace("True", "1").replace("False", "0")
        return [float(item) for item in re.findall(r"[^][,\s]+", text)]


def calls_in(file: ProfileFile) -> list[Call]:
    try:
        # The optimizer and the gradient's shape of each kind of backward pass.
        gradients = {
            (*BACKWARD.findall(event.name), *gradient.dims)
            for event in file.backwards
            for gradient in _inputs(event)[:1]
            if len(gradient.dims) == 2
        }
        return [_call(lookup, gradients) for lookup in file.lookups]
    except (IndexError, StopIteration, TypeError, ValueError, ZeroDivisionError):
        raise UserError(
            f"the inputs recorded in {file.path.name} match no FBGEMM version that embbench knows"
        ) from None


def _inputs(event: Event) -> list[_Input]:
    arguments = event.args
    if not arguments or not arguments.dims:
        return []
    return [
        _Input(*each) for each in zip_longest(arguments.dims, arguments.types, arguments.values)
    ]


def _call(lookup: LookupEvent, gradients: set[tuple[Any, ...]]) -> Call:
    operator = lookup.event.name
    module, optimizer = LOOKUP.findall(operator)[0]
    inputs = _inputs(lookup.event)
    # Releases differ in the tensors that come first. D_offsets is the last before a number.
    first_number = next(
        n for n, argument in enumerate(inputs) if not argument.dims and argument.type
    )
    before, after = inputs[: first_number - 1], inputs[first_number - 1 :]
    is_inference = module == "int_nbit_split"
    indices, offsets, pooling, weights, *rest = after[7 if is_inference else 5 :]
    features, bags = after[0].length - 1, offsets.length - 1
    if features < 1 or bags < 0:
        raise ValueError

    inner = [argument for event in lookup.inside for argument in _inputs(event)]
    # Only VBE passes a matrix of offsets, with a column for each rank and one more.
    matrices = [
        argument.dims
        for argument in (*rest, *inner)
        if argument.type == "int" and len(argument.dims) == 2
    ]
    ranks = next((int(dims[1]) - 1 for dims in matrices if int(dims[0]) == features), None)
    scalars = [argument.number for argument in rest if argument.type == "Scalar"]
    # The output's type, then max_B and two more of VBE's, which are -1 for a fixed batch.
    most_bags = scalars[1] if operator.endswith("_pt2") and len(scalars) == 4 else None
    is_vbe = bool(ranks or bags % features or most_bags is not None)

    elements, in_uvm = _weight_elements(before)
    if is_inference:
        widest = zip(_QUANTISED, [*after[2:7], *after[_FP8_MAX_DIM:]], strict=False)
        dims = {dtype: width.number for dtype, width in widest if width.number}
        max_dim, dtypes = max(dims.values(), default=None), list(dims)
        output_dtype = rest[0].number
    else:
        # A list of tensors hides their type, but the operators inside take them one by one.
        tensors = [*before, *(one for one in inner if one.length in (elements, in_uvm))]
        dtypes = [_FLOATS[one.type] for one in tensors if one.type in _FLOATS and one.length][:1]
        max_dim, output_dtype = after[2].number, _output_dtype(operator, rest)
    total_dim, gradient_width = after[1].number, None
    if total_dim is None and not is_vbe:
        like = optimizer or "Dense", bags // features
        widths = [int(gradient[2]) for gradient in gradients if gradient[:2] == like]
        gradient_width = widths[0] if len(widths) == 1 else None
    fields: Fields = {
        "weights_dtype": next(iter(dtypes), None),
        "pooling": _POOLINGS.get(pooling.number),
        "output_dtype": OUTPUT_DTYPES.get(output_dtype),
        "bounds_check_mode": None
        if pooling.number is None
        else _bounds_check(lookup, is_inference),
        "index_dtype": "int32" if indices.type == "int" else "int64",
    }
    if weights.dims and fields["pooling"] != "none":
        fields["weighted"] = True
        if not is_inference:  # the values of a feature_requires_grad are not recorded
            fields["weight_gradients"] = None if rest[0].dims else True
    facts: dict[str, str] = {}
    if module == "dense":
        fields |= DENSE_MODULE
    elif not is_inference:
        training, facts = _training(optimizer, rest)
        fields |= training
    elif len(rest) > 3 and rest[3].number:
        fields["row_alignment"] = rest[3].number
    if module == "ssd" or in_uvm:
        where = "on SSD, behind a cache" if module == "ssd" else "in UVM"
        facts["placement"] = f"The trace has rows {where}"
    if output_dtype not in (None, *OUTPUT_DTYPES):
        facts["output_dtype"] = ""
    if any(event.name.startswith("fbgemm::pruned_") for event in lookup.before):
        facts["remapping"] = ""
    notes = list(substitute_notes(facts, fields.get("optimizer", "")))
    if len(dtypes) > 1:
        notes.append(InputNote.OTHER_DTYPE.note(tables=f"One lookup has {listed(dtypes)} tables"))
    kind = "nbit" if is_inference else (optimizer or module).replace("_", "-")
    kernel = KernelSettings(
        kind, features, elements + in_uvm, total_dim, max_dim, tuple(fields.items()), tuple(notes)
    )
    bag_size = indices.length / max(1, bags)
    return Call(lookup, kernel, bags, bag_size, is_vbe, ranks, most_bags, gradient_width)


def _bounds_check(lookup: LookupEvent, is_inference: bool) -> str | None:
    checks = [event for event in lookup.before if event.name == "fbgemm::bounds_check_indices"]
    if not checks:
        return "none"
    numbers = [argument.number for argument in _inputs(checks[-1])]
    if len(numbers) < 4 or numbers[3] is None:
        return None
    is_v2 = numbers[11:12] == [2] and not is_inference
    return ("v2-" if is_v2 else "") + BOUNDS_CHECK_MODES[numbers[3]]


def _training(optimizer: str, rest: list[_Input]) -> Settings:
    """Recent releases pass lists: three for any optimizer, and then some for this one alone."""
    given: dict[str, Any] = {}
    fields: Fields = {}
    match [argument.numbers for argument in rest if argument.type == "ScalarList"]:
        case [_, [_, max_gradient], [is_experimental, _, _, _, clips, is_stochastic, *_], *more]:
            given["max_gradient"] = max_gradient if clips else None
            fields["experimental_tbe"] = bool(is_experimental)
            fields["stochastic_rounding"] = bool(is_stochastic)
            match optimizer, more:
                case "rowwise_adagrad", [[mode], [_, decay, max_norm]]:
                    given |= {"weight_decay": decay, "mode": mode, "max_norm": max_norm}
                case "adam", [[_, _, _, decay], *switches]:
                    given |= {"weight_decay": decay, "has_bias_correction": [1] in switches}
    wanted = ["max_gradient"] + ["weight_decay"] * (optimizer in ("rowwise_adagrad", "adam"))
    known, facts = optimizer_settings(optimizer, {}, **given)
    return {name: None for name in wanted if name not in given} | fields | known, facts


def _weight_elements(before: list[_Input]) -> tuple[int, int]:
    """How many weights are on the device or the host, and how many are in UVM."""
    for argument in before:
        if argument.type == "TensorList":
            is_cpu = len(argument.dims) == 3  # which passes three tensors, and has no UVM
            return int(argument.dims[0][0]), 0 if is_cpu else int(argument.dims[1][0])
    if before[0].type == "unsigned char":
        return before[0].length, before[1].length
    # On a GPU a placeholder comes first, and UVM's rows last.
    lengths = [
        tensor.length for tensor in before if tensor.type in _FLOATS and len(tensor.dims) == 1
    ]
    managed = lengths.pop() if len(lengths) > 2 else 0
    return sum(lengths), managed


def _output_dtype(operator: str, rest: list[_Input]) -> int | None:
    if operator.endswith("_cpu"):
        return rest[-1].number
    is_early = operator.endswith("_pt2") or "dense" in operator
    return rest[1].number if is_early and len(rest) > 1 else None
