"""The memory that a workload needs, known before anything is allocated."""

from dataclasses import dataclass

from embbench.workload.batches import draw_matrices
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes, row_bytes, state_bytes


@dataclass(frozen=True)
class Footprint:
    table_bytes: int
    state_bytes: int
    batch_bytes: int  # all rotating batches
    output_bytes: int  # one output, its gradient and a kernel's working copy
    largest_feature_bytes: int  # what the params reporter holds at once


def table_bytes(workload: Workload) -> int:
    return sum(rows * row_bytes(workload, dim) for rows, dim in zip(workload.rows, workload.dim, strict=True))


def footprint(workload: Workload) -> Footprint:
    bags = [int(total) for total in max(draw_matrices(workload), key=lambda matrix: matrix.sum()).sum(axis=1)]
    lookups = [round(count * mean) for count, mean in zip(bags, workload.bag_size, strict=True)]
    elements = sum(count * dim for count, dim in zip(bags, workload.feature_dims, strict=True))
    seen_rows = [min(workload.rows[t], 64 * count) for t, count in zip(workload.feature_tables, lookups, strict=True)]
    return Footprint(
        table_bytes=table_bytes(workload),
        state_bytes=sum(r * state_bytes(workload, dim) for r, dim in zip(workload.rows, workload.dim, strict=True)),
        batch_bytes=workload.batches * (8 * sum(bags) + (12 if workload.weighted else 8) * sum(lookups)),
        output_bytes=3 * elements * element_bytes(workload.output_dtype),
        largest_feature_bytes=24 * max(bags) + max(seen_rows),
    )
