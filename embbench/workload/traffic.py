"""The bytes that one call has to move, counted from the real offsets."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from embbench.workload.draws import Ints
from embbench.workload.spec import DTYPE_BITS, INTEGER_ROW_DTYPES, Workload
from embbench.workload.summary import Traffic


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
    inputs = _input_bytes(workload, counts)
    read = _looked_up_row_bytes(workload, counts)
    unique = _unique_row_bytes(workload, counts)
    output = _output_bytes(workload, counts.lookups if workload.pooling == "none" else counts.bags)
    return Traffic(
        weights=read,
        unique_weights=unique,
        **inputs,
        output=output,
        gradients=0,
        weights_written=0,
        optimizer_state=0,
        total=sum(inputs.values()) + read + output,
        unique_total=sum(inputs.values()) + unique + output,
    )


def backward_traffic(workload: Workload, counts: Counts) -> Traffic:
    """A gradient row is read for each lookup; each distinct row and its state is stepped once.

    A per-sample weight's gradient takes its lookup's row, and is as large as the weight.
    """
    inputs = _input_bytes(workload, counts)
    looked_up = 0
    if workload.weight_gradients:
        looked_up = _looked_up_row_bytes(workload, counts)
        inputs["per_sample_weights"] *= 2
    unique = _unique_row_bytes(workload, counts)
    state = 2 * _dot(counts.unique_rows, [state_bytes(workload, dim) for dim in workload.dim])
    update = sum(inputs.values()) + 2 * unique + state
    gradients = _output_bytes(workload, counts.lookups)
    distinct_gradients = counts.lookups if workload.pooling == "none" else counts.filled_bags
    return Traffic(
        weights=unique + looked_up,
        unique_weights=unique,
        **inputs,
        output=0,
        gradients=gradients,
        weights_written=unique,
        optimizer_state=state,
        total=update + gradients + looked_up,
        unique_total=update + _output_bytes(workload, distinct_gradients),
    )


def _input_bytes(workload: Workload, counts: Counts) -> dict[str, int]:
    index = element_bytes(workload.index_dtype)
    return {
        "indices": sum(counts.lookups) * index,
        "offsets": (sum(counts.bags) + 1) * index,
        "per_sample_weights": sum(counts.lookups) * _sample_weight_bytes(workload),
    }


def _sample_weight_bytes(workload: Workload) -> int:
    return 4 if workload.weighted else 0


def _looked_up_row_bytes(workload: Workload, counts: Counts) -> int:
    return _dot(counts.lookups, [row_bytes(workload, dim) for dim in workload.feature_dims])


def _unique_row_bytes(workload: Workload, counts: Counts) -> int:
    return _dot(counts.unique_rows, [row_bytes(workload, dim) for dim in workload.dim])


def _output_bytes(workload: Workload, rows_by_feature: Sequence[int]) -> int:
    return _dot(rows_by_feature, workload.feature_dims) * element_bytes(workload.output_dtype)


def forward_bytes(workload: Workload, bags: Ints, lookups: Ints) -> Ints:
    """Forward's total, less the closing offset, for counts that have a row for each feature."""
    index = element_bytes(workload.index_dtype)
    rows = np.array([[row_bytes(workload, dim)] for dim in workload.feature_dims])
    outputs = np.array(workload.feature_dims)[:, None] * element_bytes(workload.output_dtype)
    written = outputs * (lookups if workload.pooling == "none" else bags)
    moved: Ints = lookups * (rows + index + _sample_weight_bytes(workload)) + bags * index + written
    return moved


def mean_traffic(each: Sequence[Traffic]) -> Traffic:
    parts = zip(*map(astuple, each), strict=True)
    return Traffic(*(round(sum(part) / len(each)) for part in parts))


def _dot(counts: Sequence[int], widths: Sequence[int]) -> int:
    return sum(count * width for count, width in zip(counts, widths, strict=True))
