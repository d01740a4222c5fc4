"""A backend with its tables and its batches on the device."""

from dataclasses import dataclass

import torch

from embbench.backends.protocol import Backend, Batch, to_device
from embbench.backends.tables import Tables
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
        self.backend = backend(workload, tables, device)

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

    def forward(self) -> None:
        self.output = self.backend.forward(self.batch)

    def backward(self) -> None:
        self.backend.backward(self.batch, self.output, self.gradient)
