"""A batch as the reference reads it: in pieces, on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from embbench.backends.protocol import Batch
from embbench.worker.repeats import repeated
from embbench.workload.batches import HostBatch
from embbench.workload.draws import Ints
from embbench.workload.footprint import CPU_PIECE_ELEMENTS, GPU_PIECE_ELEMENTS
from embbench.workload.layout import OutputLayout
from embbench.workload.spec import Workload


def piece_elements(device: torch.device) -> int:
    """How many elements the reference works on at once, which bounds its memory."""
    return CPU_PIECE_ELEMENTS if device.type == "cpu" else GPU_PIECE_ELEMENTS


def pieces(start: int, stop: int, size: int) -> Iterator[slice]:
    for first in range(start, stop, size):
        yield slice(first, min(first + size, stop))


@dataclass(frozen=True)
class Inputs:
    """Indices and weights are those of `batch`. `host` gives only the matrix and the offsets.

    Without pooling, every lookup is a bag of its own. Bags are numbered within their feature.
    """

    workload: Workload
    host: HostBatch
    layout: OutputLayout
    batch: Batch

    @property
    def device(self) -> torch.device:
        return self.batch.indices.device

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def span(self, feature: int) -> slice:
        starts = self.host.index_starts
        return slice(int(starts[feature]), int(starts[feature + 1]))

    def lookups(self, feature: int) -> int:
        span = self.span(feature)
        return int(span.stop - span.start)

    def bag_count(self, feature: int) -> int:
        if self.workload.pooling == "none":
            return self.lookups(feature)
        return len(self.host.offsets_of(feature)) - 1

    def bag_bounds(self, feature: int, bags: Ints) -> tuple[Ints, Ints]:
        """Each bag's first position in the indices, and its length."""
        if self.workload.pooling == "none":
            return bags + self.span(feature).start, np.ones_like(bags)
        offsets = self.host.offsets_of(feature)
        return offsets[bags], offsets[bags + 1] - offsets[bags]

    def bag_at(self, feature: int, position: int) -> int:
        if self.workload.pooling == "none":
            return int(position - self.span(feature).start)
        return int(np.searchsorted(self.host.offsets_of(feature), position, side="right")) - 1

    def bags_at(self, feature: int, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The bag of each position in the indices, and that bag's length."""
        if self.workload.pooling == "none":
            return positions - self.span(feature).start, torch.ones_like(positions)
        first, last = self.host.bag_starts[feature : feature + 2].tolist()
        offsets = self.batch.offsets[first : last + 1]
        ends = torch.searchsorted(offsets, positions.to(offsets.dtype), right=True)
        bags = ends - 1
        return bags, offsets.index_select(0, ends) - offsets.index_select(0, bags)

    def output_starts(self, feature: int, bags: torch.Tensor) -> torch.Tensor:
        """Each bag's first element in the flattened output."""
        first_bags, block_starts, stride = self.layout.blocks(feature)
        shifts = block_starts - first_bags * stride
        if len(shifts) == 1:
            return bags * stride + int(shifts[0])
        blocks = torch.searchsorted(self.tensor(first_bags), bags, right=True) - 1
        return bags * stride + self.tensor(shifts).index_select(0, blocks)

    def first_bag(self, feature: int) -> int:
        """Its number among the bags of all features."""
        is_pooled = self.workload.pooling != "none"
        return int((self.host.bag_starts if is_pooled else self.host.index_starts)[feature])

    def all_output_starts(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For the bags of all features: their first elements in the output, and their dims."""
        on_host = self.layout.all_blocks()
        counts, shifts, strides, dims = map(self.tensor, on_host)
        bags = torch.arange(int(on_host[0].sum()), device=self.device)
        blocks = repeated(torch.arange(len(counts), device=self.device), counts, len(bags))
        return bags.mul_(strides[blocks]).add_(shifts[blocks]), dims[blocks]

    def factors(self, positions: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """What each lookup's row is multiplied by, given its bag's length."""
        weights = self.batch.per_sample_weights
        if weights is None:
            factors = torch.ones(len(positions), dtype=torch.float64, device=self.device)
        else:
            factors = weights.detach().index_select(0, positions).double()
        return factors / lengths if self.workload.pooling == "mean" else factors


def rows_at(tensor: torch.Tensor, starts: torch.Tensor, dim: int) -> torch.Tensor:
    """Runs of `dim` elements of the flattened tensor, in float64."""
    return tensor.reshape(-1).unfold(0, dim, 1).index_select(0, starts).double()


def checksum(batch: Batch) -> list[int]:
    """A checksum of the tensors that the backend sees. It changes with their order too."""
    size = piece_elements(batch.indices.device)
    multipliers = 2 * torch.arange(min(size, len(batch.offsets) + len(batch.indices))) + 1
    multipliers = multipliers.to(batch.indices.device)
    tensors = [batch.indices, batch.offsets]
    if batch.per_sample_weights is not None:
        tensors.append(batch.per_sample_weights.detach().view(torch.int32))
    sums = [
        (piece * multipliers[: len(piece)]).sum()
        for tensor in tensors
        for piece in tensor.split(size)
    ]
    return torch.stack(sums).tolist()
