"""A backend with its tables and its batches on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from embbench.backends.protocol import Backend, Batch, to_device
from embbench.backends.tables import Tables
from embbench.workload.batches import HostBatch
from embbench.workload.draws import Ints
from embbench.workload.layout import OutputLayout, laid_out
from embbench.workload.spec import Workload

_NOT_YET = torch.empty(0)  # shared, so that replacing it frees nothing on the clock


@dataclass(frozen=True)
class Inputs:
    """A batch, and where its bags lie. `batch` may be a shuffled or crafted form of `host`.

    Bags are numbered through all features. Without pooling, every lookup is a bag.
    """

    workload: Workload
    host: HostBatch
    batch: Batch

    @cached_property
    def layout(self) -> OutputLayout:
        return OutputLayout(self.workload, self.host)

    @property
    def device(self) -> torch.device:
        return self.batch.indices.device

    @property
    def bag_starts(self) -> Ints:
        """Each feature's first bag, and the number of bags."""
        return self.host.index_starts if self.workload.pooling == "none" else self.host.bag_starts

    def tensor(self, values: object) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)

    def ids_of(self, feature: int) -> torch.Tensor:
        return self.batch.indices[self.host.span_of(feature)]

    def has_lookups(self, feature: int) -> bool:
        return bool(self.host.index_starts[feature] < self.host.index_starts[feature + 1])

    def bounds(self, bags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each bag's first position in the indices, and its length."""
        if self.workload.pooling == "none":
            return bags, torch.ones_like(bags)
        starts = self.batch.offsets.index_select(0, bags).long()
        return starts, self.batch.offsets[1:].index_select(0, bags) - starts

    def bags_at(self, positions: torch.Tensor) -> torch.Tensor:
        """The bag of each position in the indices."""
        return positions if self.workload.pooling == "none" else self.samples_at(positions)

    def samples_at(self, positions: torch.Tensor) -> torch.Tensor:
        ends = self.batch.offsets[1:]
        return torch.searchsorted(ends, positions.to(ends.dtype), right=True)

    @cached_property
    def _blocks(self) -> list[torch.Tensor]:
        counts, *others = self.layout.blocks
        return list(map(self.tensor, [counts.cumsum(), *others]))

    def in_output(self, bags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each bag's first element in the flattened output, and its dim."""
        ends, *of_blocks = self._blocks
        blocks = torch.searchsorted(ends, bags, right=True)
        shifts, strides, dims = (values.index_select(0, blocks) for values in of_blocks)
        return shifts.addcmul_(bags, strides), dims


class LoadedBackend:
    def __init__(
        self,
        backend: type[Backend],
        workload: Workload,
        batches: list[HostBatch],
        device: torch.device,
    ) -> None:
        self.workload = workload
        self.features_by_table = workload.features_by_table()
        self.tables = Tables(workload, device)
        self.device = device
        hosts = [laid_out(workload, batch) for batch in batches]
        self.inputs = [Inputs(workload, host, to_device(workload, host, device)) for host in hosts]
        self.real_bags = [batch.matrix.sum(axis=1) for batch in batches]  # without any padding
        self.backend = backend(workload, self.tables, device)

    def ids_in(self, table: int) -> list[torch.Tensor]:
        """All the lookups of a table, by batch and feature."""
        features = self.features_by_table[table]
        return [each.ids_of(feature) for each in self.inputs for feature in features]


@dataclass
class Lookup:
    """One batch on its way through a backend."""

    backend: Backend
    batch: Batch
    gradient: torch.Tensor = _NOT_YET
    output: torch.Tensor = _NOT_YET
    # Tables and rows to read as part of backward, which makes a kernel finish what it has put off.
    reads: Sequence[tuple[int, torch.Tensor]] = ()

    def forward(self) -> None:
        self.output = self.backend.forward(self.batch)

    def backward(self) -> None:
        self.backend.backward(self.batch, self.output, self.gradient)
        for table, rows in self.reads:
            self.backend.read_rows(table, rows)
