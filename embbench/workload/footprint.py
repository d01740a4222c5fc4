"""The memory that a workload needs, known before anything is allocated."""

from collections.abc import Iterable
from dataclasses import dataclass

from embbench.workload.batches import draw_matrices
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes, row_bytes, state_bytes


@dataclass(frozen=True)
class Footprint:
    table_bytes: int
    state_bytes: int
    batch_bytes: int  # all rotating batches
    output_elements: int
    output_bytes: int  # one output, its gradient and a kernel's working copy
    largest_feature_bytes: int  # what the params reporter holds at once


def table_bytes(workload: Workload, tables: Iterable[int] | None = None) -> int:
    chosen = range(workload.tables) if tables is None else tables
    return sum(workload.rows[table] * row_bytes(workload, workload.dim[table]) for table in chosen)


def footprint(workload: Workload) -> Footprint:
    largest_matrix = max(draw_matrices(workload), key=lambda matrix: matrix.sum())
    bags = [int(total) for total in largest_matrix.sum(axis=1)]
    lookups = [round(count * mean) for count, mean in zip(bags, workload.bag_size, strict=True)]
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
    lookup_bytes = 12 if workload.weighted else 8  # an int64 index, and a float32 weight
    return Footprint(
        table_bytes=table_bytes(workload),
        state_bytes=sum(rows * state_bytes(workload, dim) for rows, dim in shapes),
        batch_bytes=workload.batches * (8 * sum(bags) + lookup_bytes * sum(lookups)),
        output_elements=elements,
        output_bytes=3 * elements * element_bytes(workload.output_dtype),
        largest_feature_bytes=24 * max(bags) + max(seen_rows),
    )
