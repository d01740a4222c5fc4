"""Two ways to a full batch's pooled rows: VBE and an expansion, or every sample looked up."""

import torch

from embbench.backends.protocol import Backend, to_device
from embbench.workload.batches import HostBatch
from embbench.workload.duplicates import Deduplicated
from embbench.workload.layout import laid_out


class Repeated:
    """One fixed batch, of all the ranks' samples in turn."""

    def __init__(self, backend: Backend, batch: HostBatch) -> None:
        self.lookups = len(batch.indices)
        self._backend = backend
        self._batch = to_device(backend.workload, laid_out(backend.workload, batch), backend.device)

    def forward(self) -> list[torch.Tensor]:
        return [self._backend.forward(self._batch)]

    def step(self, gradient: torch.Tensor) -> None:
        self._backend.backward(self._batch, self._backend.forward(self._batch), gradient)


class Expanded:
    """VBE, and then what each rank does with the block that it receives."""

    def __init__(self, backend: Backend, distinct: Deduplicated) -> None:
        self.lookups = len(distinct.batch.indices)
        self._backend = backend
        self._batch = to_device(backend.workload, distinct.batch, backend.device)
        ranks = [rank for rank, rows in enumerate(distinct.inverse_indices) if rows.size]
        bags = distinct.batch.matrix.T[ranks]
        self._bags: list[list[int]] = bags.tolist()
        self._block_sizes: list[int] = (bags @ backend.workload.feature_dims).tolist()
        self._inverse = [
            torch.tensor(distinct.inverse_indices[rank], device=backend.device) for rank in ranks
        ]

    def forward(self) -> list[torch.Tensor]:
        return self._expanded(self._backend.forward(self._batch))

    def step(self, gradient: torch.Tensor) -> None:
        output = self._backend.forward(self._batch)
        pooled = output.detach().requires_grad_()
        full = self._expanded(pooled)
        torch.autograd.backward(full, gradient.split([len(rows) for rows in full]))
        assert pooled.grad is not None
        self._backend.backward(self._batch, output, pooled.grad)

    def _expanded(self, output: torch.Tensor) -> list[torch.Tensor]:
        blocks = output.split(self._block_sizes)
        return list(map(self._backend.expand, blocks, self._bags, self._inverse))
