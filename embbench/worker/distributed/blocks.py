"""Between a backend's output and the rank-major blocks that the all-to-all sends."""

from itertools import accumulate

import torch

from embbench.workload.batches import starts_of
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload


def to_blocks(workload: Workload, matrix: Ints, output: torch.Tensor) -> torch.Tensor:
    if workload.layout == "vbe":  # which is those blocks already
        return output.contiguous()
    return torch.cat([view.reshape(-1) for view in _views(workload, matrix, output.detach())])


def from_blocks(workload: Workload, matrix: Ints, blocks: torch.Tensor) -> torch.Tensor:
    if workload.layout == "vbe":
        return blocks
    padded = blocks.new_zeros(int(matrix.sum(axis=1).max()), sum(workload.feature_dims))
    views = _views(workload, matrix, padded)
    for view, block in zip(views, blocks.split([view.numel() for view in views]), strict=True):
        view.copy_(block.view(view.shape))
    return padded


def _views(workload: Workload, matrix: Ints, padded: torch.Tensor) -> list[torch.Tensor]:
    columns = list(accumulate(workload.feature_dims, initial=0))
    first_bags = [starts_of(row).tolist() for row in matrix]
    return [
        padded[first[rank] : first[rank + 1], columns[feature] : columns[feature + 1]]
        for rank in range(workload.ranks)
        for feature, first in enumerate(first_bags)
    ]
