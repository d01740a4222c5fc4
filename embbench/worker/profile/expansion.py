"""Two ways to a full batch's pooled rows: VBE and an expansion, or every sample looked up."""

import torch

from embbench.backends.protocol import Backend, to_device
from embbench.worker.fresh import Shuffler
from embbench.workload.batches import HostBatch
from embbench.workload.duplicates import Deduplicated
from embbench.workload.layout import laid_out


class _Way:
    def __init__(self, backend: Backend, host: HostBatch) -> None:
        self.lookups = len(host.indices)
        self._backend = backend
        self._batch = self._original = to_device(backend.workload, host, backend.device)
        # As in training, bags stay whole, because the repeats are what is being timed.
        bags = host.matrix.sum(axis=1)
        self._shuffler = Shuffler(backend.workload, host, self._batch, bags, trains=True)

    def shuffle(self, call: int | None) -> None:
        """Take a fresh input for a timed call, or with None the batch's own order, for a check."""
        self._batch = self._original if call is None else self._shuffler.draw(call).batch


class Repeated(_Way):
    """One fixed batch, of all the ranks' samples in turn."""

    def __init__(self, backend: Backend, batch: HostBatch) -> None:
        super().__init__(backend, laid_out(backend.workload, batch))

    def forward(self) -> list[torch.Tensor]:
        return [self._backend.forward(self._batch)]

    def step(self, gradient: torch.Tensor) -> None:
        self._backend.backward(self._batch, self._backend.forward(self._batch), gradient)


class Expanded(_Way):
    """VBE, and then what each rank does with the block that it receives."""

    def __init__(self, backend: Backend, distinct: Deduplicated) -> None:
        super().__init__(backend, distinct.batch)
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
