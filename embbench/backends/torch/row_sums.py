"""Sums the gradients of each distinct row's lookups, with an embedding_bag over the transpose.

On a GPU, the host would have to wait to learn how many rows are distinct. So there the result has
as many entries as there could be distinct rows, and some rows fill several entries side by side.
Those entries have the same sum, so an optimizer step writes the same values from each of them.
"""

import math

import torch
from torch.nn.functional import embedding_bag

from embbench.backends.tables import gather_rows
from embbench.backends.torch.repeats import bag_of_each_lookup


def sum_by_row(
    lookups: torch.Tensor,
    gradients: torch.Tensor,
    table_rows: int,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows in rising order, and their sums. There is a gradient for each bag of `offsets`, or
    without them for each lookup.
    """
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
