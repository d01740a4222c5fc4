"""The bytes that a call moves, and the memory that a workload needs before anything is allocated.

Traffic is counted from the real offsets. Tables, optimizer state and batches are counted exactly
too. What a call needs beside them is taken to be a multiple of its input and output.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from embbench.workload.draws import Floats, Ints
from embbench.workload.inputs import batch_counts
from embbench.workload.spec import DTYPE_BITS, INTEGER_ROW_DTYPES, Workload
from embbench.workload.summary import Traffic

# The multiple allows for the fresh input, the kernel's sorts and copies, and the gaps that these
# leave in the heap. scripts/memory.py shows how well it fits.
_MARGIN = 4
# Verification works on pieces of this many elements: within a CPU's cache, or enough to keep a GPU
# busy. For each element it holds several float64 values at once, and more of them in training.
CPU_PIECE_ELEMENTS, GPU_PIECE_ELEMENTS = 2**17, 2**22
_INFERENCE_BYTES_PER_ELEMENT, _TRAINING_BYTES_PER_ELEMENT = 102, 144


@dataclass(frozen=True)
class Counts:
    """What one batch holds."""

    bags: Sequence[int]  # per feature
    filled_bags: Sequence[int]  # per feature: those that are not empty
    lookups: Sequence[int]  # per feature
    unique_rows: Sequence[int]  # per table


def element_bytes(dtype: str) -> int:
    return DTYPE_BITS[dtype] // 8


def row_bytes(workload: Workload, dim: int) -> int:
    values = math.ceil(dim * DTYPE_BITS[workload.weights_dtype] / 8)
    if workload.weights_dtype in INTEGER_ROW_DTYPES:
        return values + 4  # an fp16 scale and bias
    return values


def state_bytes(workload: Workload, dim: int) -> int:
    """Optimizer state for one row."""
    floats = {"sgd": 0, "rowwise-adagrad": 1, "adagrad": dim, "adam": 2 * dim}
    return 4 * floats[workload.optimizer]


def forward_traffic(workload: Workload, counts: Counts) -> Traffic:
    index = element_bytes(workload.index_dtype)
    widths = [row_bytes(workload, dim) for dim in workload.dim]
    looked_up = _dot(counts.lookups, [widths[table] for table in workload.feature_tables])
    unique = _dot(counts.unique_rows, widths)
    written = counts.lookups if workload.pooling == "none" else counts.bags
    moved = {
        "indices": sum(counts.lookups) * index,
        "offsets": (sum(counts.bags) + 1) * index,
        "per_sample_weights": sum(counts.lookups) * 4 * workload.weighted,
        "output": _output_bytes(workload, written),
    }
    return Traffic(
        weights=looked_up,
        unique_weights=unique,
        **moved,
        gradients=0,
        weights_written=0,
        optimizer_state=0,
        total=sum(moved.values()) + looked_up,
        unique_total=sum(moved.values()) + unique,
    )


def backward_traffic(workload: Workload, counts: Counts) -> Traffic:
    """A gradient row is read for each lookup; each distinct row and its state is stepped once.

    A per-sample weight's gradient takes its lookup's row, and is as large as the weight.
    """
    forward = forward_traffic(workload, counts)
    looked_up, unique = forward.weights * workload.weight_gradients, forward.unique_weights
    per_sample = forward.per_sample_weights * (1 + workload.weight_gradients)
    state = 2 * _dot(counts.unique_rows, [state_bytes(workload, dim) for dim in workload.dim])
    update = forward.indices + forward.offsets + per_sample + 2 * unique + state
    gradients = _output_bytes(workload, counts.lookups)
    distinct_gradients = counts.lookups if workload.pooling == "none" else counts.filled_bags
    return replace(
        forward,
        weights=unique + looked_up,
        per_sample_weights=per_sample,
        output=0,
        gradients=gradients,
        weights_written=unique,
        optimizer_state=state,
        total=update + gradients + looked_up,
        unique_total=update + _output_bytes(workload, distinct_gradients),
    )


def _output_bytes(workload: Workload, rows_by_feature: Sequence[int]) -> int:
    return _dot(rows_by_feature, workload.feature_dims) * element_bytes(workload.output_dtype)


def forward_bytes(workload: Workload, bags: Ints, lookups: Ints) -> Ints:
    """Forward's total, less the closing offset, for counts whose last axis is the features."""
    index = element_bytes(workload.index_dtype)
    rows = np.array([row_bytes(workload, dim) for dim in workload.feature_dims])
    outputs = np.array(workload.feature_dims) * element_bytes(workload.output_dtype)
    written = outputs * (lookups if workload.pooling == "none" else bags)
    moved: Ints = lookups * (rows + index + 4 * workload.weighted) + bags * index + written
    return moved


def mean_traffic(each: Sequence[Traffic]) -> Traffic:
    parts = zip(*map(astuple, each), strict=True)
    return Traffic(*(round(sum(part) / len(each)) for part in parts))


def _dot(counts: Sequence[int], widths: Sequence[int]) -> int:
    return sum(count * width for count, width in zip(counts, widths, strict=True))


@dataclass(frozen=True)
class Need:
    table_bytes: float = 0  # with all else that shrinks with the number of rows
    batch_bytes: float = 0
    managed_bytes: float = 0  # of tables that UVM keeps on the host, beside those two on the GPU


def table_bytes(workload: Workload) -> int:
    return _dot(workload.rows, [row_bytes(workload, dim) for dim in workload.dim])


def optimizer_bytes(workload: Workload) -> int:
    return _dot(workload.rows, [state_bytes(workload, dim) for dim in workload.dim])


class Footprint:
    """Each array has an entry for every timed batch that differs in size."""

    def __init__(self, workload: Workload) -> None:
        bags, lookups = np.array(batch_counts(workload), dtype=float).swapaxes(0, 1)
        self.lookups: Floats = lookups  # [batch, feature]
        self.most_bags = bags.max()  # of one feature
        if workload.layout == "padded":
            bags = np.broadcast_to(bags.max(axis=1, keepdims=True), bags.shape)
        self.looked_up_elements = lookups @ workload.feature_dims
        is_pooled = workload.pooling != "none"
        self.output_elements = (bags if is_pooled else lookups) @ workload.feature_dims
        # As they are drawn: int64 offsets and indices, and float32 weights.
        self.input_bytes = (8 * bags + (12 if workload.weighted else 8) * lookups).sum(axis=1)
        self.drawn_bytes = workload.batches * self.input_bytes.mean()


def device_need(
    workload: Workload, *, on_gpu: bool, trains: bool, holds_state: bool, scratch_bytes: int
) -> Need:
    sizes = Footprint(workload)
    call = max(sizes.input_bytes + sizes.output_elements * element_bytes(workload.output_dtype))
    batches = sizes.drawn_bytes + _MARGIN * call * (2 if trains else 1) + scratch_bytes
    if workload.index_dtype == "int32":  # a CPU holds the int64 arrays too
        batches += sizes.drawn_bytes * (-0.5 if on_gpu else 0.5)
    per_element = _TRAINING_BYTES_PER_ELEMENT if trains else _INFERENCE_BYTES_PER_ELEMENT
    batches += per_element * (GPU_PIECE_ELEMENTS if on_gpu else CPU_PIECE_ELEMENTS)

    state = optimizer_bytes(workload) * holds_state
    tables, rows = table_bytes(workload) + state, sum(workload.rows)
    if workload.placement == "device":
        return Need(tables, batches)
    resident = state if workload.optimizer == "rowwise-adagrad" else 0  # as FBGEMM places it
    managed = tables - resident
    if workload.placement == "uvm-cached":
        # Each cache slot holds the widest row and two int64. Each row has an int32 in a map, which
        # FBGEMM builds on the host.
        slot_bytes = row_bytes(workload, max(workload.dim)) + 16
        resident += math.ceil(rows * workload.cache_ratio) * slot_bytes + 4 * rows
        managed += 16 * rows
    return Need(resident, batches, managed)
