"""The gradients that backward is given, and what they add up to for each row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from embbench.backends.protocol import EPSILON
from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.verify.inputs import Inputs, piece_elements, pieces, rows_at
from embbench.worker.verify.tolerance import ULP
from embbench.workload.spec import Workload

_PERIOD = 65_521  # a prime, so that no likely mistake in an address lands on the same value
_SHIFT = 67
LARGEST_GRADIENT = 2.0**10


@dataclass(frozen=True)
class Pattern:
    """A gradient that repeats these values, so that the reference need not hold all of it."""

    values: torch.Tensor  # one period, and a row more
    largest: float

    @classmethod
    def drawn(cls, workload: Workload, device: torch.device, seed: int) -> Self:
        largest = 1.0
        # A mean divides the gradient by the bag's size. Without a larger gradient, the step would
        # be too small to change a 16-bit row.
        if workload.pooling == "mean":
            largest = max(1.0, *workload.bag_size)
        # Under clipping, at least half of the values lie beyond the bound.
        largest = min(LARGEST_GRADIENT, max(largest, 2 * workload.max_gradient))
        generator = torch.Generator().manual_seed(seed)
        period = torch.empty(_PERIOD).uniform_(-largest, largest, generator=generator)
        values = _tiled(period, _PERIOD + max(workload.dim))
        return cls(values.to(device, TORCH_DTYPES[workload.output_dtype]), largest)

    def shifted(self, steps: int) -> "Pattern":
        period = self.values[:_PERIOD].roll(steps * _SHIFT)
        return Pattern(_tiled(period, len(self.values)), self.largest)

    def times(self, power_of_two: float) -> "Pattern":
        return Pattern(self.values * power_of_two, self.largest * abs(power_of_two))

    def signs(self) -> "Pattern":
        return Pattern(torch.ones_like(self.values).copysign(self.values), 1.0)

    def tensor(self, shape: tuple[int, ...]) -> torch.Tensor:
        return _tiled(self.values[:_PERIOD], math.prod(shape)).view(shape)

    def moved(
        self,
        shape: tuple[int, ...],
        starts: torch.Tensor,
        dims: torch.Tensor,
        origins: torch.Tensor,
    ) -> torch.Tensor:
        """The gradient of shuffled bags, in which each bag has the values of its origin."""
        gradient = self.values.new_empty(math.prod(shape))
        sources = starts.index_select(0, origins) % _PERIOD
        for dim in dims.bincount().nonzero().ravel().tolist():
            bags = (dims == dim).nonzero().ravel()
            for piece in bags.split(max(1, piece_elements(starts.device) // dim)):
                rows = self.values.unfold(0, dim, 1).index_select(0, sources[piece])
                gradient.unfold(0, dim, 1).index_copy_(0, starts[piece], rows)
        return gradient.view(shape)

    def rows(self, starts: torch.Tensor, dim: int) -> torch.Tensor:
        return rows_at(self.values, starts % _PERIOD, dim)


def _tiled(period: torch.Tensor, elements: int) -> torch.Tensor:
    tiled = period.new_empty(elements)
    whole = elements - elements % _PERIOD
    tiled[:whole].view(-1, _PERIOD).copy_(period)
    tiled[whole:].copy_(period[: elements - whole])
    return tiled


@dataclass(frozen=True)
class Probe:
    """A few lookups of a feature, and for each what its bag's gradient is multiplied by."""

    positions: torch.Tensor
    multipliers: torch.Tensor


@dataclass(frozen=True)
class Step:
    """One backward call. With `probes`, by feature, all other bags have a gradient of zero."""

    inputs: Inputs
    pattern: Pattern
    probes: dict[int, Probe] | None = None
    epsilon: float = EPSILON  # as it acts in this step; see RowModel.epsilons

    def gradient(self) -> torch.Tensor:
        """A new tensor every time, as in training, so a backend may overwrite it."""
        inputs = self.inputs
        if self.probes is None:
            return self.pattern.tensor(inputs.layout.shape)
        gradient = self.pattern.values.new_zeros(inputs.layout.shape)
        for feature, probe in self.probes.items():
            dim = inputs.workload.dim[inputs.workload.feature_tables[feature]]
            starts = inputs.output_starts(feature, inputs.bags_at(feature, probe.positions)[0])
            rows = self.pattern.rows(starts, dim) * probe.multipliers.unsqueeze(1)
            elements = starts.unsqueeze(1) + torch.arange(dim, device=inputs.device)
            gradient.view(-1)[elements] = rows.to(gradient.dtype)
        return gradient

    def clip(self, values: torch.Tensor) -> torch.Tensor:
        """Clip in place, as a kernel does to the output's gradient before any other use of it."""
        bound = self.inputs.workload.max_gradient
        return values.clamp_(-bound, bound) if bound else values


class RowSet:
    """Some distinct rows of a table, in rising order, and their lookups among a batch's indices."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows
        self._first, self._last = int(rows[0]), int(rows[-1])
        # A hash table by the low bits. Where it spans all the rows, no two of them collide.
        span = self._last - self._first + 1
        self._mask = 2 ** min(span, 64 * len(rows)).bit_length() - 1
        self._is_exact = span <= self._mask
        self._slots = torch.full((self._mask + 1,), -1, dtype=torch.int32, device=rows.device)
        self._slots[rows & self._mask] = torch.arange(len(rows), device=rows.device).int()

    def find(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The places in `indices` that hold one of the rows, and which row each is."""
        indices = indices.long()
        slots = self._slots.index_select(0, indices & self._mask)
        may_match = (slots >= 0) & (indices >= self._first) & (indices <= self._last)
        places = may_match.nonzero().squeeze(1)
        if self._is_exact:
            return places, slots.index_select(0, places).long()
        candidates = indices.index_select(0, places)
        slots = torch.searchsorted(self.rows, candidates)
        matches = self.rows.index_select(0, slots) == candidates
        return places[matches], slots[matches]


@dataclass(frozen=True)
class RowGradients:
    sums: torch.Tensor  # [rows, dim], over each row's lookups
    noise: torch.Tensor  # [rows, 1], what rounding may add to a sum
    touched: torch.Tensor  # [rows, 1], whether the row is looked up


def row_gradients(step: Step, features: list[int], rows: RowSet) -> RowGradients:
    """`features` are those that read the rows' table."""
    inputs, workload = step.inputs, step.inputs.workload
    dim = workload.dim[workload.feature_tables[features[0]]]
    sums = torch.zeros(len(rows.rows), dim, dtype=torch.float64, device=inputs.device)
    noise, touched = sums.new_zeros(len(sums)), sums.new_zeros(len(sums), dtype=torch.bool)
    # FBGEMM's CUDA kernel stores a mean's divided gradient in the output's type.
    division = ULP[workload.output_dtype] / 2 if workload.pooling == "mean" else 0
    clipping = _bound_error(workload)
    summation = ULP[workload.weights_dtype] / 2  # autograd sums in the table's own type
    for feature in features:
        for positions, slots, multipliers in _lookups_of(step, feature, rows, dim):
            bags, lengths = inputs.bags_at(feature, positions)
            factors = inputs.factors(positions, lengths)
            terms = step.pattern.rows(inputs.output_starts(feature, bags), dim)
            terms = step.clip(terms.mul_(multipliers.unsqueeze(1)))
            sums.index_add_(0, slots, terms.mul_(factors.unsqueeze(1)))
            # The lookups of one bag share a gradient, so their rounding errors add up faster.
            root = lengths.double().sqrt()
            relative = 8 * ULP["fp32"] * root + summation * root.clamp(max=4) + division + clipping
            largest = step.clip(multipliers * step.pattern.largest)
            noise.index_add_(0, slots, factors.abs() * largest * relative)
            touched.index_fill_(0, slots, True)
    return RowGradients(sums, noise.unsqueeze(1), touched.unsqueeze(1))


def _bound_error(workload: Workload) -> float:
    """Relative. A kernel may clip in the gradient's own type, which rounds the bound."""
    bound = workload.max_gradient
    if not 0 < bound < LARGEST_GRADIENT:
        return 0.0
    rounded = torch.tensor(bound, dtype=TORCH_DTYPES[workload.output_dtype]).item()
    return abs(rounded - bound) / bound


def _lookups_of(
    step: Step, feature: int, rows: RowSet, dim: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The lookups of the rows, a piece at a time: their positions, their slots in `rows`, and their
    gradients' multipliers.
    """
    indices, size = step.inputs.batch.indices, piece_elements(step.inputs.device)
    if step.probes is not None:
        if probe := step.probes.get(feature):
            places, slots = rows.find(indices.index_select(0, probe.positions))
            yield probe.positions[places], slots, probe.multipliers[places]
        # The other bags have no gradient, but weight decay moves their rows all the same.
        if not step.inputs.workload.weight_decay:
            return
    multiplier = indices.new_full((1,), step.probes is None, dtype=torch.float64)
    span = step.inputs.span(feature)
    for scanned in pieces(span.start, span.stop, size):
        places, slots = rows.find(indices[scanned])
        for piece in pieces(0, len(places), max(1, size // dim)):
            yield places[piece] + scanned.start, slots[piece], multiplier
