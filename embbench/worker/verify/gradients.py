"""The gradients that backward is given."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from embbench.backends.protocol import EPSILON
from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.verify.inputs import Inputs, piece_elements, rows_at
from embbench.workload.spec import Workload

PERIOD = 65_521  # a prime, so that no likely mistake in an address lands on the same value
_SHIFT = 67
VISIT_SHIFT = 4099  # beyond any dim, so that a bag keeps none of its values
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
        period = torch.empty(PERIOD).uniform_(-largest, largest, generator=generator)
        values = _tiled(period, PERIOD + max(workload.dim))
        return cls(values.to(device, TORCH_DTYPES[workload.output_dtype]), largest)

    def shifted(self, steps: int) -> "Pattern":
        period = self.values[:PERIOD].roll(steps * _SHIFT)
        return Pattern(_tiled(period, len(self.values)), self.largest)

    def times(self, power_of_two: float) -> "Pattern":
        return Pattern(self.values * power_of_two, self.largest * abs(power_of_two))

    def cancelling(self, bound: float) -> "Pattern":
        """The pattern of timed steps, which moves along with each visit to a batch. A visit's
        gradient is new values less the last visit's new values. So none repeats, and yet their sum
        stays small and the rows never overflow. That also holds after clipping to `bound`.
        """
        period = self.values[:PERIOD].float()
        if bound:
            period = period.clamp(-bound, bound)
        changes = (period - period.roll(VISIT_SHIFT)) / 2
        if bound:
            changes[changes.abs() == bound] *= 2
        return Pattern(_tiled(changes.to(self.values.dtype), len(self.values)), self.largest)

    def signs(self) -> "Pattern":
        return Pattern(torch.ones_like(self.values).copysign(self.values), 1.0)

    def tensor(self, shape: tuple[int, ...]) -> torch.Tensor:
        return _tiled(self.values[:PERIOD], math.prod(shape)).view(shape)

    def moved(
        self,
        shape: tuple[int, ...],
        starts: torch.Tensor,
        dims: torch.Tensor,
        origins: torch.Tensor,
        visit: int,
    ) -> torch.Tensor:
        """The gradient of shuffled bags, in which each bag has the values of its origin."""
        gradient = self.values.new_empty(math.prod(shape))
        sources = (starts.index_select(0, origins) + visit * VISIT_SHIFT) % PERIOD
        for dim in dims.bincount().nonzero().ravel().tolist():
            bags = (dims == dim).nonzero().ravel()
            for piece in bags.split(max(1, piece_elements(starts.device) // dim)):
                rows = self.values.unfold(0, dim, 1).index_select(0, sources[piece])
                gradient.unfold(0, dim, 1).index_copy_(0, starts[piece], rows)
        return gradient.view(shape)

    def rows(self, starts: torch.Tensor, dim: int) -> torch.Tensor:
        return rows_at(self.values, starts % PERIOD, dim)


def _tiled(period: torch.Tensor, elements: int) -> torch.Tensor:
    tiled = period.new_empty(elements)
    whole = elements - elements % PERIOD
    tiled[:whole].view(-1, PERIOD).copy_(period)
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
