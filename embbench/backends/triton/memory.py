"""The scratch memory of the Triton kernels. Forward has none."""

from embbench.workload.footprint import Footprint
from embbench.workload.spec import Workload


def backward_scratch_bytes(workload: Workload, sizes: Footprint) -> int:
    """The transposed lookups, their sort and runs, and a partial sum for every 64 of them."""
    lookups = sum(sizes.lookups)
    columns = 1 << (max(workload.dim) - 1).bit_length()
    per_lookup = 48 if workload.weighted or workload.pooling == "mean" else 40
    runs = min(lookups, sum(workload.rows))
    return per_lookup * lookups + 4 * runs + 4 * columns * lookups // 64
