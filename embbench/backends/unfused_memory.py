"""The scratch memory of a lookup that is made of PyTorch's operators.

It is the torch backend's, and is assumed for any backend that does not declare its own.
"""

import math
from collections import Counter

from embbench.workload.batches import skew_of
from embbench.workload.footprint import Footprint, footprint, input_bytes
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes
from embbench.workload.zipf import expected_rows


def unfused_scratch_bytes(workload: Workload, *, on_gpu: bool, trains: bool) -> int:
    sizes = footprint(workload)
    scratch = _forward(workload, sizes)
    if on_gpu:  # two int64 for each lookup, while it searches for the lookup's feature
        scratch += 16 * sum(sizes.lookups)
    return max(scratch, _backward(workload, sizes)) if trains else scratch


def _selection(workload: Workload, sizes: Footprint) -> int:
    """The shifted indices; with several dims, each group's offsets and weights too."""
    if len(set(workload.dim)) > 1:
        return input_bytes(workload, sizes)
    return element_bytes(workload.index_dtype) * sum(sizes.lookups)


def _reordering(workload: Workload, sizes: Footprint, element: int) -> int:
    """A second copy of the output, and two int64 for each run of elements that moves."""
    if workload.pooling == "none" or workload.features == 1:
        return 0
    if workload.layout == "padded":
        return element * sizes.output_elements
    if workload.ranks == 1 and len(set(workload.dim)) == 1:
        return 0
    return element * sizes.output_elements + 16 * sizes.output_elements // math.gcd(*workload.dim)


def _forward(workload: Workload, sizes: Footprint) -> int:
    element = element_bytes(workload.weights_dtype)
    copies = _reordering(workload, sizes, element)
    if workload.weights_dtype != workload.output_dtype or workload.pooling == "mean":
        copies += element * sizes.output_elements
    return _selection(workload, sizes) + 16 * sum(sizes.bags) + copies


def _backward(workload: Workload, sizes: Footprint) -> int:
    copies = _reordering(workload, sizes, 4)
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
        rows = sum(_distinct_rows(workload, f, sizes.lookups[f]) for f in features)
        by_dim[dim] += sort + min(rows, workload.rows[table]) * (4 * dim * row_copies + 24)
    return _selection(workload, sizes) + copies + max(by_dim.values())


def _distinct_rows(workload: Workload, feature: int, lookups: int) -> int:
    if lookups < 1000:  # too few to be worth an estimate
        return lookups
    return round(expected_rows(skew_of(workload, feature), lookups))
