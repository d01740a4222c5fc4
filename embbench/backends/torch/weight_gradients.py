"""The gradient of the per-sample weights, in plain PyTorch."""

import torch

from embbench.backends.tables import gather_rows
from embbench.backends.torch.repeats import bag_of_each_lookup

# Rows are gathered in pieces, which stay in a CPU's cache and are few launches on a GPU.
CPU_PIECE_ELEMENTS = 2**17
GPU_PIECE_ELEMENTS = 2**24


def weight_gradients(
    table: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor, per_bag: torch.Tensor
) -> torch.Tensor:
    """For each lookup, the dot product of its row and its bag's float32 gradient.

    embedding_bag's own backward would round both the gradient and the result to a 16-bit table's
    type.
    """
    bags = bag_of_each_lookup(offsets, len(rows))
    gradients = torch.empty(len(rows), device=table.device)
    elements = CPU_PIECE_ELEMENTS if table.is_cpu else GPU_PIECE_ELEMENTS
    step = max(1, elements // table.shape[1])
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        products = gather_rows(per_bag, bags[piece]).mul_(gather_rows(table, rows[piece]))
        torch.sum(products, dim=1, out=gradients[piece])
    return gradients
