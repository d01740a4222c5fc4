"""repeat_interleave for the harness. On a GPU, ATen's would write a whole feature with one warp.

The `torch` backend has its own, which cannot serve here because a git: side brings its backends.
"""

import torch


def repeated(values: torch.Tensor, counts: torch.Tensor, total: int) -> torch.Tensor:
    """`total` is the sum of the counts, which the host then need not read from the device."""
    if values.is_cpu:
        return values.repeat_interleave(counts, output_size=total)
    positions = torch.arange(total, device=values.device)
    return values.index_select(0, torch.searchsorted(counts.cumsum(0), positions, right=True))
