"""A backend with its tables and its batches on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from embbench.backends.protocol import Backend, Batch, to_device
from embbench.backends.tables import Tables
from embbench.worker.fresh import Shuffler
from embbench.workload.batches import HostBatch
from embbench.workload.layout import OutputLayout, laid_out
from embbench.workload.spec import Workload

_NOT_YET = torch.empty(0)  # shared, so that replacing it frees nothing on the clock


class LoadedBackend:
    def __init__(
        self,
        backend: type[Backend],
        workload: Workload,
        tables: Tables,
        batches: list[HostBatch],
        device: torch.device,
    ) -> None:
        self.workload = workload
        self.tables = tables
        self.device = device
        self.host_batches = [laid_out(workload, batch) for batch in batches]
        self.layouts = [OutputLayout(workload, batch) for batch in self.host_batches]
        self.batches = [to_device(workload, batch, device) for batch in self.host_batches]
        self._real_bags = [batch.matrix.sum(axis=1) for batch in batches]
        self.backend = backend(workload, tables, device)

    def shuffler(self, number: int, *, trains: bool) -> Shuffler:
        host, batch = self.host_batches[number], self.batches[number]
        return Shuffler(self.workload, host, batch, self._real_bags[number], trains=trains)

    def has_bags(self, number: int) -> bool:
        """A rank's own features may have none in some batch, and no backend is called then."""
        return bool(self.host_batches[number].matrix.any())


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
