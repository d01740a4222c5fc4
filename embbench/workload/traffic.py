"""The bytes that one call has to move, counted from the real offsets."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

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
    """An integer row starts with an fp16 scale and bias."""
    return -(-dim * DTYPE_BITS[workload.weights_dtype] // 8) + 4 * (
        workload.weights_dtype in INTEGER_ROW_DTYPES
    )


def state_bytes(workload: Workload, dim: int) -> int:
    """Optimizer state for one row."""
    return {"sgd": 0, "rowwise-adagrad": 4, "adam": 2 * 4 * dim}[workload.optimizer]


def count_traffic(workload: Workload, counts: Counts, phase: str) -> Traffic:
    dims, lookups = workload.feature_dims, sum(counts.lookups)
    indices = lookups * element_bytes(workload.index_dtype)
    offsets = (sum(counts.bags) + 1) * element_bytes(workload.index_dtype)
    sample_weights = 4 * lookups * workload.weighted
    inputs = indices + offsets + sample_weights
    output_rows = counts.lookups if workload.pooling == "none" else counts.bags
    output = _dot(output_rows, dims) * element_bytes(workload.output_dtype)
    unique = _dot(counts.unique_rows, [row_bytes(workload, dim) for dim in workload.dim])
    if phase == "forward":
        read = _dot(counts.lookups, [row_bytes(workload, dim) for dim in dims])
        totals = (inputs + read + output, inputs + unique + output)
        return Traffic(read, unique, indices, offsets, sample_weights, output, 0, 0, 0, *totals)
    # Backward gathers a gradient row per lookup, then reads and writes each distinct row and its state once.
    gradients = _dot(counts.lookups, dims) * element_bytes(workload.output_dtype)
    state = 2 * _dot(counts.unique_rows, [state_bytes(workload, dim) for dim in workload.dim])
    update = inputs + 2 * unique + state
    gradient_rows = counts.lookups if workload.pooling == "none" else counts.filled_bags
    totals = (
        update + gradients,
        update + _dot(gradient_rows, dims) * element_bytes(workload.output_dtype),
    )
    return Traffic(
        unique, unique, indices, offsets, sample_weights, 0, gradients, unique, state, *totals
    )


def forward_bytes(workload: Workload, bags: Ints, lookups: Ints) -> Ints:
    """Forward's total, less the closing offset, shared out over counts that have a row for each feature."""
    index = element_bytes(workload.index_dtype)
    rows = np.array([[row_bytes(workload, dim)] for dim in workload.feature_dims])
    outputs = np.array(workload.feature_dims)[:, None] * element_bytes(workload.output_dtype)
    written = outputs * (lookups if workload.pooling == "none" else bags)
    moved: Ints = lookups * (rows + index + 4 * workload.weighted) + bags * index + written
    return moved


def mean_traffic(each: Sequence[Traffic]) -> Traffic:
    return Traffic(
        *(
            round(sum(getattr(one, part.name) for one in each) / len(each))
            for part in fields(Traffic)
        )
    )


def _dot(counts: Sequence[int], widths: Sequence[int]) -> int:
    return sum(count * width for count, width in zip(counts, widths, strict=True))
