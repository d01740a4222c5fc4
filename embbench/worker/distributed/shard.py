"""One rank's own tables: their lookup for every rank's samples, in the order that the all-to-all sends."""

from itertools import accumulate

import torch

from embbench.backends.protocol import to_device
from embbench.backends.reference import Reference, Step
from embbench.backends.tables import Tables
from embbench.worker.survey import load_backend
from embbench.worker.verify import check_rows
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.layout import OutputLayout, laid_out
from embbench.workload.sharding import Part, select


class OwnTables:
    def __init__(
        self,
        target: str,
        part: Part,
        tables: Tables,
        batches: list[HostBatch],
        device: torch.device,
    ) -> None:
        self._workload = workload = part.workload
        own = [select(batch, part.features) for batch in batches]
        self._matrices = [batch.matrix for batch in own]
        self._host_batches = [laid_out(workload, batch) for batch in own]
        self._batches = [to_device(workload, batch, device) for batch in self._host_batches]
        self._reference = Reference(workload, tables, device)
        self.backend = load_backend(target)(workload, tables, device)

    def has_work(self, batch: int) -> bool:
        return bool(self._matrices[batch].any())

    def forward(self, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The backend's output, and its rank-major blocks. VBE output is those blocks already."""
        output = self.backend.forward(self._batches[batch])
        if self._workload.layout == "vbe":
            return output, output
        return output, torch.cat(
            [block.reshape(-1) for block in self._blocks(batch, output.detach())]
        )

    def backward(self, batch: int, output: torch.Tensor, blocks: torch.Tensor) -> None:
        self.backend.backward(self._batches[batch], output, self._as_output(batch, blocks))

    def check_training(self, steps: list[tuple[int, torch.Tensor]]) -> None:
        """`steps` are the batches that were trained on, each with the gradient that should have arrived."""
        taken = [
            Step(self._host_batches[n], self._layout(n), self._as_output(n, blocks))
            for n, blocks in steps
        ]
        check_rows(self._workload, self._reference, taken, self.backend)

    def _layout(self, batch: int) -> OutputLayout:
        return OutputLayout(self._workload, self._host_batches[batch])

    def _as_output(self, batch: int, blocks: torch.Tensor) -> torch.Tensor:
        if self._workload.layout == "vbe":
            return blocks
        padded = blocks.new_zeros(self._layout(batch).shape)
        targets = self._blocks(batch, padded)
        for target, block in zip(
            targets, blocks.split([target.numel() for target in targets]), strict=True
        ):
            target.copy_(block.view(target.shape))
        return padded

    def _blocks(self, batch: int, padded: torch.Tensor) -> list[torch.Tensor]:
        columns = list(accumulate(self._workload.feature_dims, initial=0))
        firsts = [starts_of(row).tolist() for row in self._matrices[batch]]
        return [
            padded[first[rank] : first[rank + 1], columns[feature] : columns[feature + 1]]
            for rank in range(self._workload.ranks)
            for feature, first in enumerate(firsts)
        ]
