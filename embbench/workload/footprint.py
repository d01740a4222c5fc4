"""The memory that a workload needs, known before anything is allocated."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from embbench.workload.batches import distinct_matrices
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes, row_bytes, state_bytes
from embbench.workload.zipf import Skew, bucket_masses

# Verification works on pieces of this many elements: within a CPU's cache, or enough to keep a GPU
# busy. For each element it holds several float64 values at once, and more of them in training.
CPU_PIECE_ELEMENTS, GPU_PIECE_ELEMENTS = 2**17, 2**22
_INFERENCE_BYTES_PER_ELEMENT, _TRAINING_BYTES_PER_ELEMENT = 96, 144
_CPU_PIECES_BYTES = 60_000_000  # with the larger pieces of rows that many indices call for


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
    """A backend, and whether any of the phases that it runs trains."""

    backend: str
    trains: bool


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
    largest_matrix = max(distinct_matrices(workload), key=lambda matrix: matrix.sum())
    bags = [int(total) for total in largest_matrix.sum(axis=1)]
    lookups = [round(count * mean) for count, mean in zip(bags, workload.bag_size, strict=True)]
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
    """Of the worker that draws and describes the batches, before any table exists."""
    sizes = footprint(workload)
    return Need(
        0, sizes.batch_bytes + _padding_bytes(workload, sizes) + sizes.largest_feature_bytes
    )


def cpu_need(workload: Workload, use: Use) -> Need:
    sizes = footprint(workload)
    tables = sizes.table_bytes + _state_bytes(sizes, use) + max(workload.rows) * use.trains
    batches = sizes.batch_bytes + _padding_bytes(workload, sizes)
    if workload.index_dtype != "int64":  # otherwise the kernel's tensors are the drawn arrays
        batches += workload.batches * _input_bytes(workload, sizes)
    calls = _call_bytes(workload, sizes, use, on_gpu=False)
    return Need(tables, batches + calls + _gap_bytes(workload, sizes, use) + _CPU_PIECES_BYTES)


def _gap_bytes(workload: Workload, sizes: Footprint, use: Use) -> int:
    """A worker keeps what it frees, and glibc often cannot fit a tensor where its like has been.

    The number of such gaps is fitted to scripts/memory.py.
    """
    output = sizes.output_elements * element_bytes(workload.output_dtype)
    indices = sum(sizes.lookups) * element_bytes(workload.index_dtype)
    gaps = 2 if use.backend in ("fbgemm", "fbgemm-nbit") else 3
    return gaps * max(output, indices if use.trains else indices // 3)


def gpu_need(workload: Workload, use: Use) -> Need:
    sizes, rows = footprint(workload), sum(workload.rows)
    tables = sizes.table_bytes + _state_bytes(sizes, use) - _managed_bytes(workload, sizes, use)
    if workload.placement == "uvm-cached":
        # Every slot is as wide as the widest row and has two words; a map covers all rows.
        slot_bytes = row_bytes(workload, max(workload.dim)) + 16
        tables += math.ceil(rows * workload.cache_ratio) * slot_bytes + 4 * rows
    tables += max(workload.rows) * use.trains
    batches = workload.batches * _input_bytes(workload, sizes)
    calls = _call_bytes(workload, sizes, use, on_gpu=True)
    per_element = _TRAINING_BYTES_PER_ELEMENT if use.trains else _INFERENCE_BYTES_PER_ELEMENT
    return Need(tables, batches + calls + GPU_PIECE_ELEMENTS * per_element)


def host_need(workload: Workload, use: Use) -> Need:
    """Of a worker whose kernel runs on a GPU."""
    sizes = footprint(workload)
    tables = _managed_bytes(workload, sizes, use)
    if workload.placement == "uvm-cached":  # FBGEMM builds the cache's map on the host
        tables += 16 * sum(workload.rows)
    return Need(tables, sizes.batch_bytes + _padding_bytes(workload, sizes))


def _state_bytes(sizes: Footprint, use: Use) -> int:
    # FBGEMM's training module makes its state in its constructor.
    return sizes.state_bytes if use.trains or use.backend == "fbgemm" else 0


def _managed_bytes(workload: Workload, sizes: Footprint, use: Use) -> int:
    if workload.placement == "device":
        return 0
    if workload.optimizer == "rowwise-adagrad":  # whose state FBGEMM keeps on the GPU
        return sizes.table_bytes
    return sizes.table_bytes + _state_bytes(sizes, use)


def _padding_bytes(workload: Workload, sizes: Footprint) -> int:
    """Each batch's padded offsets, and the lengths that they are made from."""
    return 8 * (workload.batches + 1) * sum(sizes.bags) if workload.layout == "padded" else 0


def _input_bytes(workload: Workload, sizes: Footprint) -> int:
    """One batch, as the kernel gets it."""
    lookups = sum(sizes.lookups)
    weights = 4 * lookups if workload.weighted else 0
    return element_bytes(workload.index_dtype) * (sum(sizes.bags) + lookups) + weights


def _call_bytes(workload: Workload, sizes: Footprint, use: Use, *, on_gpu: bool) -> int:
    """A checked call: verification's own batch, the output, its gradient, and the scratch."""
    output = sizes.output_elements * element_bytes(workload.output_dtype)
    if use.backend == "fbgemm-nbit":
        scratch = 0
    elif use.backend == "triton":
        scratch = _triton_backward(workload, sizes) if use.trains else 0
    elif use.backend == "fbgemm":
        scratch = (_fbgemm_cuda if on_gpu else _fbgemm_cpu)(workload, sizes, use.trains)
    else:  # a plug-in too, of which nothing is known
        scratch = _torch_forward(workload, sizes)
        if on_gpu:  # two int64 for each lookup, while it searches for the lookup's feature
            scratch += 16 * sum(sizes.lookups)
        if use.trains:
            scratch = max(scratch, _torch_backward(workload, sizes))
    if use.trains and workload.weight_gradients:
        scratch += 4 * sum(sizes.lookups)
    # Verification reorders the indices of one feature at a time.
    scratch = max(scratch, element_bytes(workload.index_dtype) * max(sizes.lookups))
    return _input_bytes(workload, sizes) + output * (2 if use.trains else 1) + scratch


def _torch_selection(workload: Workload, sizes: Footprint) -> int:
    """The shifted indices; with several dims, each group's offsets and weights too."""
    if len(set(workload.dim)) > 1:
        return _input_bytes(workload, sizes)
    return element_bytes(workload.index_dtype) * sum(sizes.lookups)


def _torch_reordering(workload: Workload, sizes: Footprint, element: int) -> int:
    """A second copy of the output, and two int64 for each run of elements that moves."""
    if workload.pooling == "none" or workload.features == 1:
        return 0
    if workload.layout == "padded":
        return element * sizes.output_elements
    if workload.ranks == 1 and len(set(workload.dim)) == 1:
        return 0
    return element * sizes.output_elements + 16 * sizes.output_elements // math.gcd(*workload.dim)


def _torch_forward(workload: Workload, sizes: Footprint) -> int:
    element = element_bytes(workload.weights_dtype)
    copies = _torch_reordering(workload, sizes, element)
    if workload.weights_dtype != workload.output_dtype or workload.pooling == "mean":
        copies += element * sizes.output_elements
    return _torch_selection(workload, sizes) + 16 * sum(sizes.bags) + copies


def _torch_backward(workload: Workload, sizes: Footprint) -> int:
    copies = _torch_reordering(workload, sizes, 4)
    for is_copied in (workload.output_dtype != "fp32", workload.pooling == "mean"):
        copies += 4 * sizes.output_elements * is_copied
    # The row gradients, the rows, and each per-element moment.
    row_copies = {"adam": 4, "adagrad": 3}.get(workload.optimizer, 2)
    if workload.weights_dtype != "fp32":
        row_copies += 1
    by_dim: Counter[int] = Counter()  # the groups take turns
    for table, features in enumerate(workload.features_by_table()):
        dim = workload.dim[table]
        sort = sum(40 * sizes.lookups[feature] + 16 * sizes.bags[feature] for feature in features)
        rows = sum(_distinct_rows(workload, sizes, feature) for feature in features)
        by_dim[dim] += sort + min(rows, workload.rows[table]) * (4 * dim * row_copies + 24)
    return _torch_selection(workload, sizes) + copies + max(by_dim.values())


def _distinct_rows(workload: Workload, sizes: Footprint, feature: int) -> int:
    skew = Skew(
        workload.rows[workload.feature_tables[feature]],
        workload.zipf[feature],
        workload.zipf_offset[feature],
        workload.heavy_hitters[feature],
    )
    return _expected_rows(skew, sizes.lookups[feature])


@lru_cache(maxsize=4096)
def _expected_rows(skew: Skew, lookups: int) -> int:
    if lookups < 1000:  # too few to be worth the sum
        return min(lookups, skew.rows)
    _, widths, masses = bucket_masses(skew)
    return round(float(widths @ (1 - (1 - masses / widths) ** float(lookups))))


def _fbgemm_cpu(workload: Workload, sizes: Footprint, trains: bool) -> int:
    scratch = 0
    if workload.layout == "vbe":
        # Its CPU kernels have no VBE: offsets, output and gradient are padded to the most bags.
        most_bags = max(sizes.bags)
        padded_output = (
            most_bags * sum(workload.feature_dims) * element_bytes(workload.output_dtype)
        )
        scratch = padded_output + 8 * most_bags * workload.features + 12 * sum(sizes.bags)
    if trains:  # it transposes one table's lookups at a time
        lookups = max(
            sum(sizes.lookups[feature] for feature in features)
            for features in workload.features_by_table()
        )
        scratch += lookups * (40 if workload.weighted or workload.pooling == "mean" else 28)
    return scratch


def _fbgemm_cuda(workload: Workload, sizes: Footprint, trains: bool) -> int:
    lookups = sum(sizes.lookups)
    scratch = 12 * sum(sizes.bags) if workload.layout == "vbe" else 0  # each bag's place
    if workload.placement == "uvm-cached":  # prefetching sorts the indices, and keeps their slots
        scratch += 44 * lookups
    if trains:
        # Keys and bags before, during and after the radix sort, and the runs of equal keys.
        scratch += (60 if workload.weighted else 52) * lookups
        if workload.pooling == "mean":
            scratch += sizes.output_elements * element_bytes(workload.output_dtype)
    return scratch


def _triton_backward(workload: Workload, sizes: Footprint) -> int:
    """The transposed lookups, their sort and runs, and a partial sum for every 64 of them."""
    lookups = sum(sizes.lookups)
    columns = 1 << (max(workload.dim) - 1).bit_length()
    per_lookup = 48 if workload.weighted or workload.pooling == "mean" else 40
    runs = min(lookups, sum(workload.rows))
    return per_lookup * lookups + 4 * runs + 4 * columns * lookups // 64
