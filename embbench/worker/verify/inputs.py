"""What a checked call is given: a batch, which may be crafted, and in training a gradient."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from embbench.backends.protocol import EPSILON, Batch
from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.kernel import Inputs
from embbench.worker.verify.tolerance import LARGEST_GRADIENT, uses_fp16
from embbench.workload.byte_counts import CPU_PIECE_ELEMENTS, GPU_PIECE_ELEMENTS
from embbench.workload.spec import Workload

_MOST_HOT_LOOKUPS = 256
_PROBED_BAGS, _BAGS_TO_CHOOSE_FROM = 4, 256
_NEAR_EPSILON, _LEAST_FP16 = 2.0**-27, 2.0**-24
_POSITION_BITS = 40
_PERIOD = 65_521  # a prime, so that no likely mistake in an address lands on the same value
# Both are beyond any usual dim, so that a bag shares no values with the next bag or the next visit.
_BAG_SHIFT, _VISIT_SHIFT = 40_493, 4099


def piece_size(device: torch.device, dim: int = 1) -> int:
    """How many rows of this dim the reference works on at once, which bounds its memory."""
    return max(1, (CPU_PIECE_ELEMENTS if device.type == "cpu" else GPU_PIECE_ELEMENTS) // dim)


def counted_out(first: int, end: int, size: int, device: torch.device) -> Iterator[torch.Tensor]:
    """A range of numbers, in pieces of this size."""
    for start in range(first, end, size):
        yield torch.arange(start, min(start + size, end), device=device)


def rows_at(flat: torch.Tensor, starts: torch.Tensor, dim: int) -> torch.Tensor:
    """Runs of `dim` elements that begin at `starts`."""
    return flat.unfold(0, dim, 1).index_select(0, starts)


def _values(batch: Batch) -> list[torch.Tensor]:
    """The indices and any weights. A write to these leaves the batch's version counters alone."""
    return [each.data for each in (batch.indices, batch.per_sample_weights) if each is not None]


def checksum(batch: Batch) -> int:
    """Of the tensors that the backend sees. It changes with their order too."""
    indices, *weights = _values(batch)
    tensors = [indices, batch.offsets, *(each.view(torch.int32) for each in weights)]
    size = min(piece_size(indices.device), max(map(len, tensors)))
    multipliers = torch.arange(1, 2 * size, 2, device=indices.device)
    total = multipliers.new_zeros(())  # a sum kept for each piece would split the heap's blocks
    for tensor in tensors:
        for piece in tensor.split(size):
            total.mul_(3).add_((piece * multipliers[: len(piece)]).sum())
    return int(total)


def in_new_memory(inputs: Inputs) -> Inputs:
    return replace(inputs, batch=deepcopy(inputs.batch))


@dataclass(frozen=True)
class Probes:
    """A few long bags of each feature, which alone get a gradient in the first step.

    A row's tolerance grows with the gradients that it sums, and on a hot row it would hide a narrow
    sum. Zeros add no error, so in this step every row is held to a few units in the last place,
    while the kernel still runs its code for hot rows.

    Adagrad and Adam divide a gradient by its own size plus epsilon, and so step alike for g and for
    1000 g. For them the gradient is about as small as epsilon, against which a wrong scale shows.
    """

    positions: dict[int, torch.Tensor]  # by feature, of these bags' lookups in the indices
    scales: torch.Tensor  # for every bag, its gradient's size, which is zero for all others


@contextmanager
def crafted(inputs: Inputs) -> Iterator[Probes]:
    """For a while, the batch holds ids that expose what random ones hide.

    Its shape stays, so that the kernel runs the same code. Its addresses stay too, which shows a
    kernel that remembers results by address. Rows repeat both side by side and far apart, which
    shows one that loses the updates of duplicates. Each feature looks row 0 up exactly once.
    """
    workload, dtype = inputs.workload, TORCH_DTYPES[inputs.workload.output_dtype]
    unit = _LEAST_FP16 if uses_fp16(workload) else _NEAR_EPSILON
    probes = Probes({}, torch.zeros(inputs.bag_starts[-1], dtype=dtype, device=inputs.device))
    tensors = _values(inputs.batch)
    originals = [tensor.clone() for tensor in tensors]
    indices, *weights = tensors
    for values in weights:
        values.copy_(values.roll(1))
    for feature in filter(inputs.has_lookups, range(workload.features)):
        span = inputs.host.span_of(feature)
        stride = math.ceil((span.stop - span.start) / _BAGS_TO_CHOOSE_FROM)
        bags = inputs.bags_at(inputs.tensor(np.r_[span.start : span.stop : stride])).unique()
        bags = bags[inputs.bounds(bags)[1].argsort(descending=True)[:_PROBED_BAGS]]
        starts, lengths = inputs.bounds(bags)
        scales = (unit * lengths).to(dtype) if workload.pooling == "mean" else unit
        probes.scales[bags] = 1 if workload.optimizer == "sgd" else scales
        spans = map(slice, starts.tolist(), (starts + lengths).tolist())
        probed = probes.positions[feature] = inputs.tensor(np.r_[*spans])

        ids, last_row = indices[span], workload.rows[workload.feature_tables[feature]] - 1
        ids.neg_().add_(last_row).clamp_(min=min(1, last_row))
        ids[1::8] = ids[:-1:8].clone()
        ids[2 :: max(5, len(ids) // _MOST_HOT_LOOKUPS)] = last_row
        indices[probed[1:4]] = last_row
        indices[probed[:1]] = 0
        for values in weights:  # any other weight would round the least fp16 gradient away
            values[probed] = 1
    yield probes
    for tensor, original in zip(tensors, originals, strict=True):
        tensor.copy_(original)


def draw_pattern(workload: Workload, device: torch.device) -> torch.Tensor:
    """The values that gradients are cut from. They repeat, so that the reference can work out any
    bag's gradient again and need not keep it.
    """
    largest = 1.0
    # A mean divides the gradient by the bag's size. Without a larger gradient, the step would be
    # too small to change a 16-bit row.
    if workload.pooling == "mean":
        largest = max(1.0, *workload.bag_size)
    # Under clipping, at least half of the values lie beyond the bound.
    largest = min(LARGEST_GRADIENT, max(largest, 2 * workload.max_gradient))
    generator = torch.Generator().manual_seed(0)
    period = torch.empty(_PERIOD).uniform_(-largest, largest, generator=generator)
    pattern = period.repeat(1 + math.ceil(max(workload.dim) / _PERIOD))
    return pattern.to(device, TORCH_DTYPES[workload.output_dtype])


def probing(pattern: torch.Tensor, workload: Workload) -> torch.Tensor:
    """The pattern of the step with probes. Where that is scaled down to epsilon, its values are all
    near 1, and in fp16 there is room for nothing but their signs.
    """
    if workload.optimizer == "sgd":
        return pattern
    spread = 0 if uses_fp16(workload) else 0.5 / float(pattern.abs().max())
    return (1 - spread * pattern.abs()).copysign(pattern)


def cancelling(pattern: torch.Tensor, bound: float) -> torch.Tensor:
    """The pattern of timed steps. A visit's gradient is new values less the last visit's new
    values. So none repeats, and yet their sum stays small and the rows never overflow. That also
    holds after clipping to `bound`.
    """
    values = pattern.float().clamp(-bound, bound) if bound else pattern.float()
    changes = (values - values.roll(_VISIT_SHIFT)) / 2
    if bound:
        changes[changes.abs() == bound] *= 2
    return changes.to(pattern.dtype)


@dataclass(frozen=True)
class Step:
    """One backward call. A bag's gradient is a run of the pattern, chosen by the bag's number and
    by which visit to the batch this is.
    """

    inputs: Inputs
    pattern: torch.Tensor
    visit: int = 0
    probes: Probes | None = None
    epsilon: float = EPSILON  # as it acts in this step
    positions: torch.Tensor | None = None  # of the only lookups that matter, if they are known

    def gradient(self, origins: torch.Tensor | None = None) -> torch.Tensor:
        """A new tensor every time, as in training, so a backend may overwrite it.

        If the batch is shuffled, bag b takes along the gradient of bag `origins[b]`. Every row then
        gets what it would in the original order, and the reference need not follow the shuffle.
        """
        inputs = self.inputs
        gradient = self.pattern.new_empty(inputs.layout.shape)
        for bags in counted_out(0, inputs.bag_starts[-1], piece_size(inputs.device), inputs.device):
            starts, dims = inputs.in_output(bags)
            sources = bags if origins is None else origins.index_select(0, bags)
            for dim in dims.bincount().nonzero().ravel().tolist():
                of_dim = (dims == dim).nonzero().ravel()
                for piece in of_dim.split(piece_size(inputs.device, dim)):
                    rows = self._of_bags(sources.index_select(0, piece), dim)
                    gradient.view(-1).unfold(0, dim, 1).index_copy_(0, starts[piece], rows)
        return gradient

    def _of_bags(self, bags: torch.Tensor, dim: int) -> torch.Tensor:
        rows = rows_at(self.pattern, (bags * _BAG_SHIFT + self.visit * _VISIT_SHIFT) % _PERIOD, dim)
        return rows.mul_(self.probes.scales[bags, None]) if self.probes else rows

    def clipped(self, bags: torch.Tensor, dim: int) -> torch.Tensor:
        """Some bags' gradients in float64, as a kernel clips them before any other use."""
        return self._clip(self._of_bags(bags, dim).double())

    @cached_property
    def _largest(self) -> torch.Tensor:
        return self.pattern.abs().max().double()

    def largest(self, bags: torch.Tensor) -> torch.Tensor:
        """A bound on those bags' clipped gradients, at any visit."""
        return self._clip(self._largest * (self.probes.scales[bags] if self.probes else 1))

    def _clip(self, values: torch.Tensor) -> torch.Tensor:
        bound = self.inputs.workload.max_gradient
        return values.clamp_(-bound, bound) if bound else values

    def lookups(self, features: list[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The positions and the ids, in pieces, of these features' lookups that may move a row."""
        inputs, size = self.inputs, piece_size(self.inputs.device)
        indices, starts = inputs.batch.indices, inputs.host.index_starts
        if self.positions is not None:
            yield from ((piece, indices[piece]) for piece in self.positions.split(size))
            return
        for feature in filter(inputs.has_lookups, features):
            # Weight decay moves a row that is looked up even if its gradient is zero.
            if self.probes and not inputs.workload.weight_decay:
                positions = self.probes.positions[feature]
                yield positions, indices[positions]
                continue
            positions_in_pieces = counted_out(
                starts[feature], starts[feature + 1], size, inputs.device
            )
            yield from zip(positions_in_pieces, inputs.ids_of(feature).split(size), strict=True)

    def by_rows(self, features: list[int], bounds: torch.Tensor) -> Iterator["Step"]:
        """The step on each range of a table's rows, which these bounds divide. One sort finds the
        lookups of them all. A scan for each range would take time by the square of the lookups.
        """
        if not len(bounds):
            yield self
            return
        parts = (
            torch.searchsorted(bounds, ids.long(), right=True) << _POSITION_BITS | positions
            for positions, ids in self.lookups(features)
        )
        keys = torch.cat([bounds[:0], *parts]).cpu().numpy()
        keys.sort()  # numpy's needs no memory
        ends = keys.searchsorted(np.arange(1, len(bounds) + 1) << _POSITION_BITS)
        for part in np.split(keys, ends):
            yield replace(self, positions=self.inputs.tensor(part % 2**_POSITION_BITS))
