"""Sums the gradients of each distinct row's lookups, with an embedding_bag over the transpose."""

import math

import torch
from torch.nn.functional import embedding_bag

from embbench.backends.torch.repeats import bag_of_each_lookup


def sum_by_row(
    lookups: torch.Tensor,
    gradients: torch.Tensor,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct rows, and their sums. There is a gradient for each bag of `offsets`, or without
    them for each lookup.
    """
    rows, order = lookups.sort()
    bags = order
    if offsets is not None:
        bags = bag_of_each_lookup(offsets, len(rows)).index_select(0, order)
    unique, counts = rows.unique_consecutive(return_counts=True)
    weights = None if weights is None else weights.index_select(0, order)
    starts = counts.cumsum(0) - counts
    if _sums_in_two_levels(rows.device):
        return unique.long(), _two_level_sum(bags, gradients, starts, weights)
    summed = embedding_bag(bags, gradients, starts, mode="sum", per_sample_weights=weights)
    return unique.long(), summed


def _sums_in_two_levels(device: torch.device) -> bool:
    """A GPU sums each bag serially, so one hot row would keep the rest of it idle."""
    return device.type != "cpu"


def _two_level_sum(
    bags: torch.Tensor, per_bag: torch.Tensor, starts: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    """Cuts the runs at every multiple of the root of the lookups, sums the pieces, then the runs.

    No bag of either level is much longer than that root. Every size is known to the host: a cut
    at a run's start just makes an empty piece.
    """
    length = max(1, math.isqrt(len(bags)))
    cuts = torch.arange(0, len(bags), length, device=bags.device)
    pieces = torch.cat([starts, cuts]).sort().values
    partial = embedding_bag(bags, per_bag, pieces, mode="sum", per_sample_weights=weights)
    every_piece = torch.arange(pieces.shape[0], device=bags.device)
    return embedding_bag(every_piece, partial, torch.searchsorted(pieces, starts), mode="sum")
