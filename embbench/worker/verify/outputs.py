"""Checks a forward pass's output."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from embbench.backends.tables import TORCH_DTYPES
from embbench.units import counted
from embbench.worker.verify.inputs import Inputs, piece_elements, pieces, rows_at
from embbench.worker.verify.mistakes import Comparison, Mistakes
from embbench.worker.verify.tolerance import WrongResultError, sum_tolerance, wrong_values
from embbench.workload.batches import starts_of
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload

RowSource = Callable[[int, torch.Tensor], torch.Tensor]  # some rows of a table, in float64


def check_form(inputs: Inputs, output: object) -> None:
    shape, dtype = inputs.layout.shape, TORCH_DTYPES[inputs.workload.output_dtype]
    if not isinstance(output, torch.Tensor):
        raise WrongResultError(f"forward returned {type(output).__name__}, not a tensor")
    # A subclass could put off its work until it is read, which is after the clock has stopped.
    if type(output) is not torch.Tensor:
        raise WrongResultError(
            f"forward returned {type(output).__name__}, a subclass of Tensor; "
            "return a plain torch.Tensor that holds the finished values"
        )
    if output.layout != torch.strided:
        raise WrongResultError(f"the output's layout is {output.layout}; return a dense tensor")
    if output.shape != shape or output.dtype != dtype:
        raise WrongResultError(
            f"the output is {output.dtype} {list(output.shape)}, not {dtype} {list(shape)}"
        )
    if output.device.type != inputs.device.type:
        raise WrongResultError(f"the output is on {output.device}, not on {inputs.device}")


def check_output(
    inputs: Inputs,
    output: torch.Tensor,
    rows_of: RowSource,
    share: float,
    seed: int,
    only_rank: int | None = None,
) -> None:
    """Compare every value of that share of each feature's bags with the reference.

    `only_rank` is for a batch that holds just that rank's samples.
    """
    check_form(inputs, output)
    for _, _, comparison in _compared(inputs, output, rows_of, share, seed):
        if wrong_values(inputs.workload, *comparison).any():
            raise WrongResultError(_diagnosis(inputs, output, rows_of, only_rank))


def _compared(
    inputs: Inputs, output: torch.Tensor, rows_of: RowSource, share: float = 1, seed: int = 0
) -> Iterator[tuple[int, Ints, Comparison]]:
    """A feature, some of its bags, and their values beside the reference's."""
    flat, rng = output.detach().reshape(-1), np.random.default_rng(seed)
    for feature, dim in enumerate(inputs.workload.feature_dims):
        count = inputs.bag_count(feature)
        chosen = sample_of(count, share, rng) if share < 1 else None
        size = max(1, piece_elements(inputs.device) // dim)
        for piece in pieces(0, count if chosen is None else len(chosen), size):
            bags = np.arange(piece.start, piece.stop) if chosen is None else chosen[piece]
            actual = rows_at(flat, inputs.output_starts(feature, inputs.tensor(bags)), dim)
            yield feature, bags, (actual, *expected_bags(inputs, feature, bags, rows_of))


def _diagnosis(
    inputs: Inputs, output: torch.Tensor, rows_of: RowSource, only_rank: int | None
) -> str:
    """Looks at every bag, even if the check that failed took a sample."""
    workload, mistakes = inputs.workload, Mistakes(inputs.workload)
    first_rank, has_whole_features = only_rank or 0, only_rank is None
    for feature, bags, comparison in _compared(inputs, output, rows_of):
        ranks, samples = _ranks_and_samples(inputs, feature, bags)
        lengths = inputs.bag_bounds(feature, bags)[1]
        traits: dict[str, np.ndarray | int] = {
            "feature": feature,
            "rank": ranks + first_rank,
            "length": lengths,
            "first in their feature": has_whole_features & (bags == 0),
            "last in their feature": has_whole_features & (bags == inputs.bag_count(feature) - 1),
            "first on their rank": samples == 0,
            "last on their rank": samples == inputs.host.matrix[feature][ranks] - 1,
        }
        name = partial(_name_among, inputs, feature, bags, first_rank)
        mistakes.add(comparison, wrong_values(workload, *comparison), name, traits)
    noun = "output row" if workload.pooling == "none" else "bag"
    return mistakes.reason(noun, list(_shared_by_wrong_bags(workload, mistakes)))


def _shared_by_wrong_bags(workload: Workload, mistakes: Mistakes) -> Iterator[str]:
    length, shorter = mistakes.shared("length"), mistakes.threshold("length")
    if length == 0:
        yield "empty"
    elif shorter:
        yield f"longer than {counted(shorter, 'lookup')}"
    elif length:
        yield f"of length {length:,}"
    whose = "its" if mistakes.wrong_items == 1 else "their"
    for end in ("first", "last"):
        places = (f"{end} in their feature", f"{end} on their rank")
        if place := next(filter(mistakes.shared, places), None):
            yield place.replace("their", whose)
    if mistakes.wrong_items == 1:  # the reason names its feature and rank anyway
        return
    if (feature := mistakes.shared("feature")) is not None:
        yield f"in {_feature_name(workload, feature)}"
    if (rank := mistakes.shared("rank")) is not None:
        yield f"on rank {rank}"


def sample_of(count: int, share: float, rng: np.random.Generator) -> Ints:
    """The sample always holds the first and the last, where kernels most often go wrong."""
    if not count:
        return np.empty(0, np.int64)
    return np.unique([0, count - 1, *rng.integers(count, size=int(share * count))])


def bag_name(inputs: Inputs, feature: int, bag: int, first_rank: int = 0) -> str:
    workload = inputs.workload
    (rank,), (sample,) = _ranks_and_samples(inputs, feature, np.array([bag]))
    place = f"rank {first_rank + rank}, sample {sample}"
    if workload.layout == "padded":  # where the ranks' samples follow one another as one batch
        place = f"sample {sample} of the padded batch"
    if workload.pooling == "none":
        place += f", lookup {bag} of the feature"
    return f"{_feature_name(workload, feature)}, {place}"


def _name_among(inputs: Inputs, feature: int, bags: Ints, first_rank: int, slot: int) -> str:
    return bag_name(inputs, feature, int(bags[slot]), first_rank)


def _feature_name(workload: Workload, feature: int) -> str:
    return f"feature {workload.feature_names[feature] if workload.feature_names else feature}"


def _ranks_and_samples(inputs: Inputs, feature: int, bags: Ints) -> tuple[Ints, Ints]:
    if inputs.workload.pooling == "none":  # `bags` are lookups, so find the samples that hold them
        positions = bags + inputs.span(feature).start
        bags = np.searchsorted(inputs.host.offsets_of(feature), positions, side="right") - 1
    first_bags = starts_of(inputs.host.matrix[feature])
    ranks = np.searchsorted(first_bags, bags, side="right") - 1
    return ranks, bags - first_bags[ranks]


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
