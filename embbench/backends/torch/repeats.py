"""Spreads a value for each feature or bag over its lookups.

On a GPU, ATen's repeat_interleave writes all repeats of an entry with one warp, so a feature or a
long bag would be nearly serial. A binary search gives every element a thread of its own.
"""

import numpy as np
import torch

from embbench.workload.draws import Ints


def searches(device: torch.device) -> bool:
    return device.type != "cpu"


def repeat(values: Ints, counts: Ints, device: torch.device) -> torch.Tensor:
    if not searches(device):
        return torch.from_numpy(np.repeat(values, counts))
    # A copy from pageable memory may wait for the stream.
    pinned = torch.from_numpy(np.stack([values, counts.cumsum()])).pin_memory()
    both = pinned.to(device, non_blocking=True)
    entries = _entries(both[1], int(counts.sum()))
    return both[0].index_select(0, entries)


def bag_of_each_lookup(offsets: torch.Tensor, lookups: int) -> torch.Tensor:
    if not searches(offsets.device):
        return torch.repeat_interleave(offsets.diff().long(), output_size=lookups)
    return _entries(offsets[1:], lookups)


def _entries(ends: torch.Tensor, total: int) -> torch.Tensor:
    """For each position below `total`, the first entry that ends after it."""
    positions = torch.arange(total, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, positions, right=True)
