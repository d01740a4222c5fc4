"""The bytes that one call has to move, counted from the real offsets."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from embbench.workload.spec import DTYPE_BITS, Workload


@dataclass(frozen=True)
class Counts:
    """What one batch holds."""

    bags: Sequence[int]  # per feature
    lookups: Sequence[int]  # per feature
    unique_rows: Sequence[int]  # per table


@dataclass(frozen=True)
class Traffic:
    """Bytes per call. `unique_total` counts every row once, as if the cache never missed twice."""

    weights: int
    unique_weights: int
    indices: int
    offsets: int
    per_sample_weights: int
    output: int
    gradients: int
    weights_written: int
    optimizer_state: int
    total: int
    unique_total: int


def element_bytes(dtype: str) -> int:
    return DTYPE_BITS[dtype] // 8


def row_bytes(workload: Workload, dim: int) -> int:
    return dim * element_bytes(workload.weights_dtype)


def state_bytes(workload: Workload, dim: int) -> int:
    """Optimizer state for one row."""
    return {"sgd": 0, "rowwise-adagrad": 4, "adam": 2 * 4 * dim}[workload.optimizer]


def count_traffic(workload: Workload, counts: Counts, phase: str) -> Traffic:
    dims, lookups = workload.feature_dims, sum(counts.lookups)
    indices = lookups * element_bytes(workload.index_dtype)
    offsets = (sum(counts.bags) + 1) * element_bytes(workload.index_dtype)
    sample_weights = 4 * lookups * workload.weighted
    inputs = indices + offsets + sample_weights
    output = _dot(counts.bags, dims) * element_bytes(workload.output_dtype)
    unique = _dot(counts.unique_rows, [row_bytes(workload, dim) for dim in workload.dim])
    if phase == "forward":
        read = _dot(counts.lookups, [row_bytes(workload, dim) for dim in dims])
        totals = (inputs + read + output, inputs + unique + output)
        return Traffic(read, unique, indices, offsets, sample_weights, output, 0, 0, 0, *totals)
    # Backward gathers a gradient row per lookup, then reads and writes each distinct row and its state once.
    gradients = _dot(counts.lookups, dims) * element_bytes(workload.output_dtype)
    state = 2 * _dot(counts.unique_rows, [state_bytes(workload, dim) for dim in workload.dim])
    update = inputs + 2 * unique + state
    totals = (update + gradients, update + min(gradients, output))
    return Traffic(unique, unique, indices, offsets, sample_weights, 0, gradients, unique, state, *totals)


def mean_traffic(each: Sequence[Traffic]) -> Traffic:
    return Traffic(*(round(sum(getattr(one, part.name) for one in each) / len(each)) for part in fields(Traffic)))


def _dot(counts: Sequence[int], widths: Sequence[int]) -> int:
    return sum(count * width for count, width in zip(counts, widths, strict=True))
