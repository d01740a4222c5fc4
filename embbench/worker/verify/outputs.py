"""Checks a forward pass's output."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.verify.inputs import Inputs, piece_elements, pieces, rows_at
from embbench.worker.verify.tolerance import WrongResultError, check_close, sum_tolerance
from embbench.workload.draws import Ints

RowSource = Callable[[int, torch.Tensor], torch.Tensor]  # some rows of a table, in float64


def check_form(inputs: Inputs, output: object) -> None:
    shape, dtype = inputs.layout.shape, TORCH_DTYPES[inputs.workload.output_dtype]
    if not isinstance(output, torch.Tensor):
        raise WrongResultError(f"forward returned {type(output).__name__}, not a tensor")
    if output.shape != shape or output.dtype != dtype:
        raise WrongResultError(
            f"the output is {output.dtype} {list(output.shape)}, not {dtype} {list(shape)}"
        )
    if output.device.type != inputs.device.type:
        raise WrongResultError(f"the output is on {output.device}, not on {inputs.device}")


def check_output(
    inputs: Inputs, output: torch.Tensor, rows_of: RowSource, share: float, seed: int
) -> None:
    """Compare every value of that share of each feature's bags with the reference."""
    check_form(inputs, output)
    flat, rng = output.detach().reshape(-1), np.random.default_rng(seed)
    for feature, dim in enumerate(inputs.workload.feature_dims):
        count = inputs.bag_count(feature)
        chosen = sample_of(count, share, rng) if share < 1 else None
        size = max(1, piece_elements(inputs.device) // dim)
        for piece in pieces(0, count if chosen is None else len(chosen), size):
            bags = np.arange(piece.start, piece.stop) if chosen is None else chosen[piece]
            actual = rows_at(flat, inputs.output_starts(feature, inputs.tensor(bags)), dim)
            expected, tolerance = expected_bags(inputs, feature, bags, rows_of)
            name_row = partial(_bag_name, inputs, feature, bags)
            check_close(inputs.workload, actual, expected, tolerance, name_row)


def sample_of(count: int, share: float, rng: np.random.Generator) -> Ints:
    """The sample always holds the first and the last, where kernels most often go wrong."""
    if not count:
        return np.empty(0, np.int64)
    return np.unique([0, count - 1, *rng.integers(count, size=int(share * count))])


def bag_name(inputs: Inputs, feature: int, bag: int) -> str:
    names = inputs.workload.feature_names
    return f"feature {names[feature] if names else feature}, bag {bag}"


def _bag_name(inputs: Inputs, feature: int, bags: Ints, row: int) -> str:
    return bag_name(inputs, feature, int(bags[row]))


def expected_bags(
    inputs: Inputs, feature: int, bags: Ints, rows_of: RowSource
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bags' right values, and the tolerance of each."""
    workload, batch = inputs.workload, inputs.batch
    table = workload.feature_tables[feature]
    starts, lengths = inputs.bag_bounds(feature, bags)
    # Where each bag would end if these bags' lookups were put one after another.
    ends = np.cumsum(lengths)
    ends_there, shifts = inputs.tensor(ends), inputs.tensor(starts - (ends - lengths))
    sums = torch.zeros(len(bags), workload.dim[table], dtype=torch.float64, device=inputs.device)
    largest_term = sums.new_ones(len(bags))
    for piece in pieces(0, int(ends[-1]), max(1, piece_elements(inputs.device) // sums.shape[1])):
        places = torch.arange(piece.start, piece.stop, device=inputs.device)
        slots = torch.searchsorted(ends_there, places, right=True)
        positions = places + shifts.index_select(0, slots)
        rows = rows_of(table, batch.indices.index_select(0, positions).long())
        if batch.per_sample_weights is not None:
            weights = batch.per_sample_weights.detach().index_select(0, positions).double()
            largest_term.scatter_reduce_(0, slots, weights.abs(), "amax")
            rows = rows * weights.unsqueeze(1)
        largest_term.scatter_reduce_(0, slots, rows.abs().amax(dim=1), "amax")
        sums.index_add_(0, slots, rows)
    counts = inputs.tensor(lengths).double().unsqueeze(1)
    tolerance = sum_tolerance(workload, sums, counts, largest_term.unsqueeze(1))
    divisor = counts.clamp(min=1) if workload.pooling == "mean" else 1
    return sums / divisor, tolerance / divisor
