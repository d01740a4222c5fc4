"""The memory that a workload needs, known before anything is allocated."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from embbench.workload.batches import batch_counts
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes, row_bytes, state_bytes

# Verification works on pieces of this many elements: within a CPU's cache, or enough to keep a GPU
# busy. For each element it holds several float64 values at once, and more of them in training.
CPU_PIECE_ELEMENTS, GPU_PIECE_ELEMENTS = 2**17, 2**22
_INFERENCE_BYTES_PER_ELEMENT, _TRAINING_BYTES_PER_ELEMENT = 96, 144
_CPU_PIECES_BYTES = 60_000_000  # what verification holds at most on a CPU


@dataclass(frozen=True)
class Footprint:
    """Counts are those of the largest batch."""

    table_bytes: int
    state_bytes: int
    batch_bytes: int  # all rotating batches, as they are drawn
    output_elements: int
    largest_feature_bytes: int  # what the params reporter holds at once
    bags: list[int]  # per feature, with any padding
    lookups: list[int]  # per feature


@dataclass(frozen=True)
class Use:
    """How one backend uses memory on one workload. `Backend` documents the last three."""

    trains: bool  # in any of the phases that it runs
    scratch_bytes: int = 0
    always_holds_state: bool = False
    heap_gaps: int = 3


@dataclass(frozen=True)
class Need:
    table_bytes: int = 0  # with all else that shrinks with the number of rows
    batch_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.table_bytes + self.batch_bytes

    def times(self, copies: int) -> "Need":
        return Need(copies * self.table_bytes, copies * self.batch_bytes)


def table_bytes(workload: Workload, tables: Iterable[int] | None = None) -> int:
    chosen = range(workload.tables) if tables is None else tables
    return sum(workload.rows[table] * row_bytes(workload, workload.dim[table]) for table in chosen)


def footprint(workload: Workload) -> Footprint:
    counts = batch_counts(workload)
    bags, lookups = (
        max(each, key=lambda count: count @ np.array(workload.feature_dims, float)).tolist()
        for each in zip(*counts, strict=True)
    )
    lookup_bytes = 12 if workload.weighted else 8  # an int64 index, and a float32 weight
    batch_bytes = workload.batches * (8 * sum(bags) + lookup_bytes * sum(lookups))
    if workload.layout == "padded":
        bags = [max(bags)] * len(bags)
    output_rows = lookups if workload.pooling == "none" else bags
    elements = sum(
        count * dim for count, dim in zip(output_rows, workload.feature_dims, strict=True)
    )
    # Counting distinct rows takes a byte for each row, unless sorting the indices is cheaper.
    seen_rows = [
        min(workload.rows[table], 64 * count)
        for table, count in zip(workload.feature_tables, lookups, strict=True)
    ]
    shapes = zip(workload.rows, workload.dim, strict=True)
    return Footprint(
        table_bytes=table_bytes(workload),
        state_bytes=sum(rows * state_bytes(workload, dim) for rows, dim in shapes),
        batch_bytes=batch_bytes,
        output_elements=elements,
        largest_feature_bytes=24 * max(bags) + max(seen_rows),
        bags=bags,
        lookups=lookups,
    )


def drawing_need(workload: Workload) -> Need:
    """The need of the worker that draws and describes the batches, before any table exists."""
    sizes = footprint(workload)
    return Need(
        0, sizes.batch_bytes + _padding_bytes(workload, sizes) + sizes.largest_feature_bytes
    )


def cpu_need(workload: Workload, use: Use) -> Need:
    sizes = footprint(workload)
    tables = sizes.table_bytes + _state_bytes(sizes, use) + max(workload.rows) * use.trains
    batches = sizes.batch_bytes + _padding_bytes(workload, sizes)
    if workload.index_dtype != "int64":  # otherwise the kernel's tensors are the drawn arrays
        batches += workload.batches * input_bytes(workload, sizes)
    calls = _call_bytes(workload, sizes, use)
    return Need(tables, batches + calls + _gap_bytes(workload, sizes, use) + _CPU_PIECES_BYTES)


def _gap_bytes(workload: Workload, sizes: Footprint, use: Use) -> int:
    """Memory that is free but unusable. A worker never gives freed memory back to the system,
    and glibc often cannot fit a new tensor into the gap that one of the same size has left.
    """
    output = sizes.output_elements * element_bytes(workload.output_dtype)
    indices = sum(sizes.lookups) * element_bytes(workload.index_dtype)
    return use.heap_gaps * max(output, indices if use.trains else indices // 3)


def gpu_need(workload: Workload, use: Use) -> Need:
    sizes, rows = footprint(workload), sum(workload.rows)
    tables = sizes.table_bytes + _state_bytes(sizes, use) - _managed_bytes(workload, sizes, use)
    if workload.placement == "uvm-cached":
        # Each cache slot holds the widest row and two int64. Each row has an int32 in a map.
        slot_bytes = row_bytes(workload, max(workload.dim)) + 16
        tables += math.ceil(rows * workload.cache_ratio) * slot_bytes + 4 * rows
    tables += max(workload.rows) * use.trains
    batches = workload.batches * input_bytes(workload, sizes)
    calls = _call_bytes(workload, sizes, use)
    per_element = _TRAINING_BYTES_PER_ELEMENT if use.trains else _INFERENCE_BYTES_PER_ELEMENT
    return Need(tables, batches + calls + GPU_PIECE_ELEMENTS * per_element)


def host_need(workload: Workload, use: Use) -> Need:
    """The host memory of a worker whose kernel runs on a GPU."""
    sizes = footprint(workload)
    tables = _managed_bytes(workload, sizes, use)
    if workload.placement == "uvm-cached":  # FBGEMM builds the cache's map on the host
        tables += 16 * sum(workload.rows)
    return Need(tables, sizes.batch_bytes + _padding_bytes(workload, sizes))


def _state_bytes(sizes: Footprint, use: Use) -> int:
    return sizes.state_bytes if use.trains or use.always_holds_state else 0


def _managed_bytes(workload: Workload, sizes: Footprint, use: Use) -> int:
    if workload.placement == "device":
        return 0
    if workload.optimizer == "rowwise-adagrad":  # whose state FBGEMM keeps on the GPU
        return sizes.table_bytes
    return sizes.table_bytes + _state_bytes(sizes, use)


def _padding_bytes(workload: Workload, sizes: Footprint) -> int:
    """Each batch's padded offsets, and the lengths that they are made from."""
    return 8 * (workload.batches + 1) * sum(sizes.bags) if workload.layout == "padded" else 0


def input_bytes(workload: Workload, sizes: Footprint) -> int:
    """The size of one batch, as the kernel gets it."""
    lookups = sum(sizes.lookups)
    weights = 4 * lookups if workload.weighted else 0
    return element_bytes(workload.index_dtype) * (sum(sizes.bags) + lookups) + weights


def _call_bytes(workload: Workload, sizes: Footprint, use: Use) -> int:
    """A call: its fresh or crafted batch, the output, its gradient, and the scratch."""
    output = sizes.output_elements * element_bytes(workload.output_dtype)
    scratch = use.scratch_bytes
    if use.trains and workload.weight_gradients:
        scratch += 4 * sum(sizes.lookups)
    # Shuffling holds three int64 for each lookup of a piece, and six for each bag.
    piece = min(sum(sizes.lookups), max(sizes.lookups) + GPU_PIECE_ELEMENTS)
    scratch = max(scratch, 24 * piece + 48 * sum(sizes.bags))
    return input_bytes(workload, sizes) + output * (2 if use.trains else 1) + scratch
