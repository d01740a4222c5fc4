"""The scratch memory of FBGEMM's training module."""

from embbench.workload.footprint import Footprint
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes


def cpu_scratch_bytes(workload: Workload, sizes: Footprint, trains: bool) -> int:
    scratch = _clipped_gradient_bytes(workload, sizes, trains)
    if workload.layout == "vbe":
        # Its CPU kernels have no VBE: offsets, output and gradient are padded to the most bags.
        most_bags = max(sizes.bags)
        padded_output = (
            most_bags * sum(workload.feature_dims) * element_bytes(workload.output_dtype)
        )
        scratch += padded_output + 8 * most_bags * workload.features + 12 * sum(sizes.bags)
    if trains:  # it transposes one table's lookups at a time
        lookups = max(
            sum(sizes.lookups[feature] for feature in features)
            for features in workload.features_by_table()
        )
        scratch += lookups * (40 if workload.weighted or workload.pooling == "mean" else 28)
    return scratch


def cuda_scratch_bytes(workload: Workload, sizes: Footprint, trains: bool) -> int:
    lookups = sum(sizes.lookups)
    scratch = 12 * sum(sizes.bags) if workload.layout == "vbe" else 0  # each bag's place
    scratch += _clipped_gradient_bytes(workload, sizes, trains)
    if workload.placement == "uvm-cached":  # prefetching sorts the indices, and keeps their slots
        scratch += 44 * lookups
    if trains:
        # Keys and bags before, during and after the radix sort, and the runs of equal keys.
        scratch += (60 if workload.weighted else 52) * lookups
        if workload.pooling == "mean":
            scratch += sizes.output_elements * element_bytes(workload.output_dtype)
    return scratch


def _clipped_gradient_bytes(workload: Workload, sizes: Footprint, trains: bool) -> int:
    is_clipped = trains and workload.max_gradient
    return sizes.output_elements * element_bytes(workload.output_dtype) if is_clipped else 0
