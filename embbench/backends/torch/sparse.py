"""The steps of a lookup that embedding_bag lacks, in plain PyTorch: spreading values over lookups,
summing gradients by row, and FBGEMM's optimizers. None of them makes the host wait for a GPU.
"""

import math

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE, upload
from embbench.backends.tables import gather_rows
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload

# For the weights' gradient, rows are gathered in pieces, which stay in a CPU's cache and are few
# launches on a GPU.
CPU_PIECE_ELEMENTS = 2**17
GPU_PIECE_ELEMENTS = 2**24
_CPU_SORTED_LOOKUPS = 2**23


def searches(device: torch.device) -> bool:
    return device.type != "cpu"


def repeat(values: Ints, counts: Ints, device: torch.device) -> torch.Tensor:
    if not searches(device):
        return torch.from_numpy(np.repeat(values, counts))
    both = upload(np.stack([values, counts.cumsum()]), device)
    return both[0].index_select(0, _entries(both[1], int(counts.sum())))


def bag_of_each_lookup(offsets: torch.Tensor, lookups: int) -> torch.Tensor:
    if not searches(offsets.device):
        return torch.repeat_interleave(offsets.diff().long(), output_size=lookups)
    return _entries(offsets[1:], lookups)


def _entries(ends: torch.Tensor, total: int) -> torch.Tensor:
    """For each position below `total`, the first entry that ends after it.

    On a GPU, ATen's repeat_interleave writes all repeats of an entry with one warp, so a feature or
    a long bag would be nearly serial. A binary search gives every element its thread.
    """
    positions = torch.arange(total, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, positions, right=True)


def sum_by_row(
    lookups: torch.Tensor,
    gradients: torch.Tensor,
    table_rows: int,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows in rising order, and their sums. There is a gradient for each bag of `offsets`, or
    without them for each lookup. It is an embedding_bag over the transposed lookups.

    On a GPU, the host would have to wait to learn how many rows are distinct. So there the result
    has as many entries as there could be distinct rows, and some rows fill several entries side by
    side. Those have the same sum, so an optimizer step writes the same values from each of them.
    """
    size = max(_CPU_SORTED_LOOKUPS, 4 * table_rows)
    if lookups.is_cpu and len(lookups) > 2 * size:
        return _sum_in_parts(lookups, gradients, table_rows, offsets, weights, size)
    ascending, order = lookups.sort()
    bags = order
    if offsets is not None:
        bags = bag_of_each_lookup(offsets, len(order)).index_select(0, order)
    rows, starts = find_runs(ascending, table_rows)
    weights = None if weights is None else weights.index_select(0, order)
    if rows.is_cpu:
        return rows, embedding_bag(bags, gradients, starts, mode="sum", per_sample_weights=weights)
    sums = _two_level_sum(bags, gradients, starts, weights)
    # Of a row's entries, only the last has any lookups before the next entry starts.
    return rows, gather_rows(sums, torch.searchsorted(rows, rows, right=True) - 1)


def _sum_in_parts(
    lookups: torch.Tensor,
    gradients: torch.Tensor,
    table_rows: int,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    size: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A sort takes six times the memory of its ids. Where they far outnumber the rows, a sum for
    every row takes less, so they are sorted a part at a time.
    """
    sums = gradients.new_zeros(table_rows, gradients.shape[1])
    is_read = torch.zeros(table_rows, dtype=torch.bool)
    for start in range(0, len(lookups), size):
        span = bags = slice(start, start + size)
        ids, bounds = lookups[span], None
        if offsets is not None:  # of the bags that reach into this part
            first, end = np.searchsorted(offsets.numpy(), [start + 1, start + len(ids)]).tolist()
            bags = slice(first - 1, end)
            bounds = (offsets[first - 1 : end + 1] - start).clamp_(0, len(ids))
        scales = None if weights is None else weights[span]
        rows, of_part = sum_by_row(ids, gradients[bags], table_rows, bounds, scales)
        sums.index_add_(0, rows, of_part)
        is_read[rows] = True
    return is_read.nonzero().ravel(), sums[is_read]


def find_runs(ascending: torch.Tensor, table_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows among sorted lookups, and where the run of each starts."""
    if ascending.is_cpu:
        rows, counts = ascending.unique_consecutive(return_counts=True)
        return rows.long(), counts.cumsum(0) - counts
    runs_so_far = (ascending.diff(prepend=ascending[:1] - 1) != 0).cumsum(0)
    entries = min(len(ascending), table_rows)
    # The repeats are spread over all rows, since many writes to one row would queue up.
    runs = torch.arange(entries, device=ascending.device) * runs_so_far[-1:] // max(1, entries)
    starts = torch.searchsorted(runs_so_far, runs, right=True)
    return ascending.index_select(0, starts).long(), starts


def _two_level_sum(
    bags: torch.Tensor, per_bag: torch.Tensor, starts: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    """A GPU sums each bag serially, so one hot row would keep the rest of it idle.

    This cuts the runs at every multiple of the root of the lookups, sums the pieces, then the runs.
    No bag of either level is much longer than that root. Every size is known to the host: a cut
    at a run's start just makes an empty piece.
    """
    length = max(1, math.isqrt(len(bags)))
    cuts = torch.arange(0, len(bags), length, device=bags.device)
    pieces = torch.cat([starts, cuts]).sort().values
    partial = embedding_bag(bags, per_bag, pieces, mode="sum", per_sample_weights=weights)
    every_piece = torch.arange(len(pieces), device=bags.device)
    first_pieces = every_piece[: len(starts)] + torch.searchsorted(cuts, starts)
    return embedding_bag(every_piece, partial, first_pieces, mode="sum")


def weight_gradients(
    table: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor, per_bag: torch.Tensor
) -> torch.Tensor:
    """For each lookup, the dot product of its row and its bag's float32 gradient.

    embedding_bag's backward would round both the gradient and the result to a 16-bit table's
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


def clip(workload: Workload, gradient: torch.Tensor) -> torch.Tensor:
    bound = workload.max_gradient
    return gradient.clamp_(-bound, bound) if bound else gradient


class SparseOptimizer:
    """Steps only the rows that were looked up."""

    def __init__(self, workload: Workload, weights: torch.Tensor) -> None:
        self._name = name = workload.optimizer
        self._decay, self._decay_mode = workload.weight_decay, workload.weight_decay_mode
        self._weights = weights
        self._steps = 0
        moments = {"sgd": 0, "rowwise-adagrad": 1, "adagrad": 1, "adam": 2}[name]
        columns = 1 if name == "rowwise-adagrad" else weights.shape[1]
        self._state = torch.zeros(moments, len(weights), columns, device=weights.device).unbind()

    def step(self, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        """`gradient` has each row's float32 sum, and is overwritten. A row that is listed several
        times has its whole sum each time, and takes one step.
        """
        self._steps += 1
        moved = gather_rows(self._weights, rows).float()
        if self._decay and self._decay_mode == "l2":
            gradient.add_(moved, alpha=self._decay)
        elif self._decay:
            moved.mul_(1 - LEARNING_RATE * self._decay)
        if self._name == "adam":
            gradient = self._adam(rows, gradient)
        elif self._name != "sgd":
            gradient = self._adagrad(rows, gradient)
        moved.sub_(gradient, alpha=LEARNING_RATE)
        self._weights.index_copy_(0, rows, moved.to(self._weights.dtype))

    def _adagrad(self, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        terms, share = gradient, 1.0
        if self._name == "rowwise-adagrad":
            terms, share = (
                torch.linalg.vector_norm(gradient, dim=1, keepdim=True),
                1 / gradient.shape[1],
            )
        squares = gather_rows(self._state[0], rows).addcmul_(terms, terms, value=share)
        self._state[0].index_copy_(0, rows, squares)
        return gradient.div_(squares.sqrt_().add_(EPSILON))

    def _adam(self, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        beta1, beta2 = ADAM_BETAS
        first = gather_rows(self._state[0], rows).lerp_(gradient, 1 - beta1)
        second = gather_rows(self._state[1], rows).lerp_(gradient.square_(), 1 - beta2)
        self._state[0].index_copy_(0, rows, first)
        self._state[1].index_copy_(0, rows, second)
        divisor = second.div_(1 - beta2**self._steps).sqrt_().add_(EPSILON)
        return first.div_(1 - beta1**self._steps).div_(divisor)
