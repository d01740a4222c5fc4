"""A workload for each distinct lookup of a trace, with what the trace lacked assumed and noted."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.entries import (
    OPTIMIZERS,
    OUTPUT_DTYPES,
    POOLINGS,
    Reader,
    Source,
    WorkloadEntry,
    distinct_names,
    lacking_note,
)
from embbench.sources.kineto.events import is_execution_trace, is_trace, read_events
from embbench.sources.kineto.lookups import Call, KernelSettings, read_call
from embbench.workload import values
from embbench.workload.batches import split_evenly
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.spec import DTYPE_BITS, INTEGER_ROW_DTYPES, Workload
from embbench.workload.summary import ModelPart
from embbench.workload.sweeps import MAX_SWEEP

# One module's calls differ a little in their real inputs. Sizes further apart are another lookup.
_SAME_LOOKUP = 1.25
_DIM_MULTIPLE = 4


def _takes(source: Source) -> bool:
    return is_trace(source.text) or is_execution_trace(source.text)


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    events = read_events(source.text)
    # Each step repeats the same backward events. Dropping repeats keeps matching them quick.
    backwards = list(
        {(backward.name, str(backward.args)): backward for backward in events.backwards}.values()
    )
    lookups = list(_distinct([read_call(lookup, backwards) for lookup in events.lookups]))
    if not lookups:
        raise UserError("its lookups hold no bags")
    if len(lookups) > MAX_SWEEP:
        raise UserError(
            f"it has {len(lookups):,} distinct lookups, above the limit of {MAX_SWEEP:,}"
        )
    model = changes.get("name", source.model_name)
    names = distinct_names([f"{model}.{_kind(calls[0].kernel)}" for calls in lookups])
    part = ModelPart(model, calls=len(lookups))
    return [_entry(name, calls, part, changes) for name, calls in zip(names, lookups, strict=True)]


def _distinct(calls: list[Call]) -> Iterator[list[Call]]:
    alike: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        if call.bags:
            alike[call.kernel, None if call.kernel.is_vbe else call.bags].append(call)
    for group in alike.values():
        same: list[Call] = []
        for call in sorted(group, key=lambda call: call.indices):
            if same and call.indices > _SAME_LOOKUP * same[-1].indices:
                yield same
                same = []
            same.append(call)
        yield same


def _kind(kernel: KernelSettings) -> str:
    if kernel.is_inference:
        return "nbit"
    return (kernel.optimizer or kernel.module).replace("_", "-")


def _entry(name: str, calls: list[Call], part: ModelPart, changes: Fields) -> WorkloadEntry:
    call = calls[len(calls) // 2]
    kernel = call.kernel
    assumed = {"zipf": "uniform indices"}
    fields = _kernel_fields(kernel, assumed)
    dims = _dims(kernel, assumed)
    # So that tables of a given dim still add up to the recorded size.
    mean_dim = fmean(changes.get("dim", dims))
    rows = _rows(kernel, mean_dim, fields["weights_dtype"])
    assumed["rows"] = f"a table of {rows:,} rows for each feature, from the weights' total size"
    bag_size = call.indices / call.bags
    assumed["bag_size"] = f"the mean bag, {bag_size:.4g}, in every feature"
    fields |= {
        "name": name,
        "batch_sizes": _matrix(call, assumed),
        "rows": rows,
        "dim": dims,
        "bag_size": bag_size,
    }
    notes = [*lacking_note(f"the trace of {name}", assumed, changes), *_substitutions(kernel)]
    if calls[0].indices != calls[-1].indices:
        notes.append(
            InputNote.MEDIAN_CALL.note(
                name=name, calls=len(calls), fewest=calls[0].indices, most=calls[-1].indices
            )
        )
    elif len(calls) > 1:
        notes.append(InputNote.CALLS_ALIKE.note(name=name, calls=len(calls)))
    if kernel.is_inference:
        return WorkloadEntry(
            parse_fields(fields), (INFERENCE_BACKEND,), ("forward",), (), tuple(notes), part
        )
    return WorkloadEntry(parse_fields(fields), notes=tuple(notes), part=part)


def _kernel_fields(kernel: KernelSettings, assumed: dict[str, str]) -> Fields:
    optimizer = "sgd" if kernel.module == "dense" else OPTIMIZERS.get(kernel.optimizer or "")
    recorded = {
        "weights_dtype": next(iter(kernel.weights_dtypes), None),
        "pooling": dict(enumerate(POOLINGS)).get(-1 if kernel.pooling is None else kernel.pooling),
        "output_dtype": OUTPUT_DTYPES.get(
            -1 if kernel.output_dtype is None else kernel.output_dtype
        ),
    }
    for name, what in (
        ("weights_dtype", "rows"),
        ("pooling", "pooling"),
        ("output_dtype", "output"),
    ):
        if recorded[name] is None:
            recorded[name] = getattr(Workload, name)
            assumed[name] = f"{recorded[name]} {what}"
    is_weighted = kernel.is_weighted and recorded["pooling"] != "none"
    if is_weighted and not kernel.is_inference:
        assumed["weight_gradients"] = "no gradient for the per-sample weights"
    return recorded | {
        "optimizer": optimizer,
        "weighted": is_weighted,
        "layout": "vbe" if kernel.is_vbe else "padded",
        "index_dtype": "int32" if kernel.has_int32_indices else "int64",
    }


def _dims(kernel: KernelSettings, assumed: dict[str, str]) -> list[int]:
    """A dim for each feature, from the sum and the largest, which is all that a trace has."""
    features = values.whole(1, values.MAX_FEATURES)(kernel.features)
    if not kernel.total_dim:
        assumed["dim"] = f"dim {Workload.dim[0]}"
        return [Workload.dim[0]] * features
    if kernel.max_dim and kernel.max_dim * features == kernel.total_dim:
        return [kernel.max_dim] * features
    widest = [kernel.max_dim] if kernel.max_dim and features > 1 else []
    left = kernel.total_dim - sum(widest)
    unit = _DIM_MULTIPLE if left % _DIM_MULTIPLE == 0 else 1
    others = split_evenly(np.array([left // unit]), features - len(widest))[0] * unit
    if len(others) > 1:
        assumed["dim"] = f"even dims that add up to {kernel.total_dim:,}"
    return [*widest, *others.tolist()]


def _rows(kernel: KernelSettings, dim: float, dtype: str) -> int:
    row_elements = dim
    if kernel.is_inference:  # whose weights are bytes, with a scale and a bias in integer rows
        row_elements = dim * DTYPE_BITS[dtype] / 8 + (4 if dtype in INTEGER_ROW_DTYPES else 0)
    return max(1, round(kernel.weight_elements / row_elements / kernel.features))


def _matrix(call: Call, assumed: dict[str, str]) -> Ints:
    features, ranks = call.kernel.features, call.kernel.ranks or 1
    values.check_cells(features, ranks)
    totals = split_evenly(np.array([values.whole()(call.bags)]), features)[0]
    if call.kernel.is_vbe:
        how = "evenly"
        if call.most_bags and features > 1:
            others = split_evenly(np.array([call.bags - call.most_bags]), features - 1)[0]
            totals = np.concatenate([[call.most_bags], others])
            how = f"as {call.most_bags:,} in one feature and the rest evenly"
        assumed["batch_sizes"] = f"its {call.bags:,} bags spread {how}"
    return split_evenly(totals, ranks)


def _substitutions(kernel: KernelSettings) -> Iterator[Note]:
    if kernel.module == "dense":
        yield InputNote.DENSE_MODULE.note()
    elif kernel.optimizer not in OPTIMIZERS and not kernel.is_inference:
        yield InputNote.OTHER_OPTIMIZER.note(optimizer=kernel.optimizer)
    if kernel.module == "ssd":
        yield InputNote.OTHER_PLACEMENT.note(tables="The trace has rows on SSD, behind a cache")
    elif kernel.has_uvm:
        yield InputNote.OTHER_PLACEMENT.note(tables="The trace has rows in UVM")
    if len(kernel.weights_dtypes) > 1:
        dtypes = " and ".join(kernel.weights_dtypes)
        yield InputNote.OTHER_DTYPE.note(tables=f"One lookup has {dtypes} tables")


READER = Reader(_takes, _read, applies=("name",))
