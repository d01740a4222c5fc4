"""What one lookup operator's recorded inputs say of its call."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from embbench.errors import UserError
from embbench.lists import listed
from embbench.notes import InputNote, Note
from embbench.sources.fbgemm_settings import (
    DENSE_MODULE,
    OUTPUT_DTYPES,
    Settings,
    optimizer_settings,
    substitute_notes,
)
from embbench.sources.kineto.events import BACKWARD, LOOKUP, Event, LookupEvent, ProfileFile
from embbench.workload.spec import BOUNDS_CHECK_MODES, POOLINGS, Fields

_FLOATS = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
_QUANTISED = ("int2", "int4", "int8", "fp16", "fp32")  # in the order of their max_D arguments
_POOLINGS: dict[int | None, str] = dict(enumerate(POOLINGS))
_FP8_MAX_DIM = 15  # the position of fp8's max_D, counted from D_offsets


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


@dataclass(frozen=True)
class Call:
    lookup: LookupEvent
    kernel: KernelSettings
    bags: int
    indices: int
    is_vbe: bool
    ranks: int | None
    most_bags: int | None  # in one feature
    gradient_width: int | None  # the sum of the dims, where the lookup does not say it

    @property
    def bag_size(self) -> float:
        return self.indices / max(1, self.bags)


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
    name = LOOKUP.fullmatch(lookup.event.name)
    assert name
    inputs = _inputs(lookup.event)
    # Releases differ in the tensors that come first. D_offsets is the last before a number.
    first_number = next(
        n for n, argument in enumerate(inputs) if not argument.dims and argument.type
    )
    before, after = inputs[: first_number - 1], inputs[first_number - 1 :]
    is_inference = name["module"] == "int_nbit_split"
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
    most_bags = scalars[1] if lookup.event.name.endswith("_pt2") and len(scalars) == 4 else None
    is_vbe = bool(ranks or bags % features or most_bags is not None)

    elements, in_uvm = _weight_elements(before)
    # A list of tensors hides their type, but the operators inside take them one by one.
    weight_tensors = [*before, *(one for one in inner if one.length in (elements, in_uvm))]
    dtypes = [_FLOATS[one.type] for one in weight_tensors if one.type in _FLOATS and one.length][:1]
    max_dim = after[2].number
    if is_inference:
        widest = dict(zip((*_QUANTISED, "fp8"), [*after[2:7], *after[_FP8_MAX_DIM:]], strict=False))
        dims = {dtype: width.number for dtype, width in widest.items() if width.number}
        max_dim, dtypes = max(dims.values(), default=None), list(dims)
    total_dim, gradient_width = after[1].number, None
    if total_dim is None and not is_vbe:
        like = name["optimizer"] or "Dense", bags // features
        widths = [int(gradient[2]) for gradient in gradients if gradient[:2] == like]
        gradient_width = widths[0] if len(widths) == 1 else None
    output_dtype = _output_dtype(lookup.event.name, rest, is_inference)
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
    if name["module"] == "dense":
        fields |= DENSE_MODULE
    elif not is_inference:
        training, facts = _training(name["optimizer"] or "", rest)
        fields |= training
    elif len(rest) > 3 and rest[3].number:
        fields["row_alignment"] = rest[3].number
    if name["module"] == "ssd" or in_uvm:
        where = "on SSD, behind a cache" if name["module"] == "ssd" else "in UVM"
        facts["placement"] = f"The trace has rows {where}"
    if output_dtype not in (None, *OUTPUT_DTYPES):
        facts["output_dtype"] = ""
    if any(event.name.startswith("fbgemm::pruned_") for event in lookup.before):
        facts["remapping"] = ""
    notes = list(substitute_notes(facts, fields.get("optimizer", "")))
    if len(dtypes) > 1:
        notes.append(InputNote.OTHER_DTYPE.note(tables=f"One lookup has {listed(dtypes)} tables"))
    kind = "nbit" if is_inference else (name["optimizer"] or name["module"]).replace("_", "-")
    kernel = KernelSettings(
        kind, features, elements + in_uvm, total_dim, max_dim, tuple(fields.items()), tuple(notes)
    )
    return Call(lookup, kernel, bags, indices.length, is_vbe, ranks, most_bags, gradient_width)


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
        if argument.type == "TensorList":  # a CPU passes three tensors, and has no UVM
            return int(argument.dims[0][0]), 0 if len(argument.dims) == 3 else int(
                argument.dims[1][0]
            )
    if before[0].type == "unsigned char":
        return before[0].length, before[1].length
    # On a GPU a placeholder comes first, and UVM's rows last.
    lengths = [
        tensor.length for tensor in before if tensor.type in _FLOATS and len(tensor.dims) == 1
    ]
    managed = lengths.pop() if len(lengths) > 2 else 0
    return sum(lengths), managed


def _output_dtype(operator: str, rest: list[_Input], is_inference: bool) -> int | None:
    if is_inference:
        return rest[0].number
    if operator.endswith("_cpu"):
        return rest[-1].number
    is_early = operator.endswith("_pt2") or "dense" in operator
    return rest[1].number if is_early and len(rest) > 1 else None
