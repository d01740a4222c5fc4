"""The two kinds of function as backends. All that these add around the function is timed."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from embbench.backends.function import trial
from embbench.backends.function.signature import KernelFunction
from embbench.backends.function.training import TrainedTable, differentiate, plain_tensor
from embbench.backends.protocol import Backend, Batch, Region
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.backends.torch.bag import Group, Lookups, TorchBag
from embbench.workload.footprint import footprint
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes

_NOTHING = torch.empty(0)


def backend_of(function: KernelFunction) -> type[Backend]:
    adapter = _BatchFunction if function.takes_batch else _BagFunction
    return type(adapter.__name__, (adapter,), {"function": function})


class _Function(Backend):
    function: ClassVar[KernelFunction]
    honours = TorchBag.honours

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        return (
            super().unsupported(workload, device, phase)
            or trial.why_not_callable(cls.function, workload)
            or cls._trial(workload, device).why_declined(phase)
        )

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        scratch = super().scratch_bytes(workload, device, trains)
        if not trains:
            return scratch
        element = element_bytes(workload.weights_dtype)
        if cls._trial(workload, device).has_dense_gradient():
            return scratch + element * int(np.dot(workload.rows, workload.dim))
        # A sparse gradient has a row for each lookup, and a 16-bit one is summed in float32.
        elements = int(np.dot(footprint(workload).lookups, workload.feature_dims))
        return scratch + elements * (4 if element == 4 else 4 + element)

    @classmethod
    def extra_work(cls, workload: Workload, device: torch.device, phase: str) -> dict[str, str]:
        narrow_sums = TorchBag.extra_work(workload, device, phase)
        return narrow_sums if narrow_sums and cls._trial(workload, device).keeps_row_type() else {}

    @classmethod
    def _trial(cls, workload: Workload, device: torch.device) -> trial.Trial:
        return trial.Trial(cls.function, workload, device)

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._trained: dict[int, TrainedTable] = {}  # empty until training starts

    def _call(self, *inputs: Any, per_sample_weights: torch.Tensor | None) -> torch.Tensor:
        return plain_tensor(self.function(self.workload, inputs, per_sample_weights), "output")

    def _followed(self, sample_weights: torch.Tensor | None) -> torch.Tensor | None:
        """Autograd follows the per-sample weights only where their gradient is asked for."""
        if sample_weights is not None and self._trained and self.workload.weight_gradients:
            return sample_weights.detach().requires_grad_()
        return sample_weights

    def _begin_backward(self, gradient: torch.Tensor) -> None:
        for table in self._trained.values():
            table.forget_gradient()
        if bound := self.workload.max_gradient:
            gradient.clamp_(-bound, bound)

    def _step(
        self,
        output: torch.Tensor,
        gradient: torch.Tensor,
        lookups: dict[TrainedTable, torch.Tensor],
        sample_weights: torch.Tensor | None,
    ) -> torch.Tensor:
        """Update the tables that one call read. Returns its per-sample weights' gradient, which is
        empty unless that was asked for.
        """
        followed = (
            [] if sample_weights is None or not sample_weights.requires_grad else [sample_weights]
        )
        gradients = differentiate(output, [*(table.leaf for table in lookups), *followed], gradient)
        for table, rows in lookups.items():
            table.optimizer.step(*table.row_gradients(gradients.pop(0), rows))
        if not followed:
            return _NOTHING
        return torch.zeros_like(followed[0]) if gradients[0] is None else gradients[0]

    def _check_gradients(self) -> None:
        for table in self._trained.values():
            table.check_other_rows()

    def _step_regions(self) -> list[Region]:
        regions: list[Region] = []
        for table in self._trained.values():
            regions += [(table, "row_gradients", "lookup"), (table.optimizer, "step", "optimizer")]
        return regions


class _BagFunction(_Function, TorchBag):
    """The torch backend, with the function in the place of embedding_bag."""

    def forward(self, batch: Batch) -> torch.Tensor:
        self._calls: list[tuple[Lookups, torch.Tensor]] = []  # for each group, while training
        return super().forward(batch)

    def _pool(self, group: Group, part: Lookups) -> torch.Tensor:
        weight = self._trained[group.dim].leaf if self._trained else group.weights
        if part.weights is not None:  # embedding_bag wants them in the rows' type
            part = replace(part, weights=self._followed(part.weights.to(weight.dtype)))
        if bags := len(part.offsets) - 1:
            pooled = self._call(weight, part.rows, part.offsets, per_sample_weights=part.weights)
        else:
            pooled = group.weights[:0]
        if pooled.shape != (bags, group.dim):
            raise ValueError(
                f"the function returned {list(pooled.shape)} for {bags} bags of dim {group.dim}. "
                "It must give [bags, dim], and offsets hold the end, as with "
                "include_last_offset=True"
            )
        if self._trained:
            self._calls.append((part, pooled))
        return (pooled.detach() if pooled.requires_grad else pooled).contiguous()

    def start_training(self) -> None:
        self._trained = {
            dim: TrainedTable(self.workload, group.weights) for dim, group in self._groups.items()
        }

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        self._begin_backward(gradient)
        calls, self._calls = self._calls, []
        matrix = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
        gradients = self._by_group(gradient, matrix, [part for part, _ in calls])
        of_weights = [
            self._step(pooled, per_bag.view(pooled.shape), {table: part.rows}, part.weights)
            for table, (part, pooled), per_bag in zip(
                self._trained.values(), calls, gradients, strict=True
            )
        ]
        if self.workload.weight_gradients:
            self._weight_gradients = self._in_input_order(batch, of_weights)

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        self._check_gradients()
        return super().read_rows(table, rows)

    def regions(self) -> list[Region]:
        return super().regions() + self._step_regions()


class _BatchFunction(_Function):
    """The function gets each feature's table and the whole batch, and lays out its own output."""

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._tables = [tables.tensor(table) for table in range(workload.tables)]
        self._weights = [self._tables[table] for table in workload.feature_tables]
        self._features_by_table = workload.features_by_table()

    def forward(self, batch: Batch) -> torch.Tensor:
        self._sample_weights = self._followed(batch.per_sample_weights)
        if self._sample_weights is not batch.per_sample_weights:
            batch = replace(batch, per_sample_weights=self._sample_weights)
        output = self._call(self._weights, batch, per_sample_weights=self._sample_weights)
        return output.to(TORCH_DTYPES[self.workload.output_dtype])

    def start_training(self) -> None:
        self._trained = {
            table: TrainedTable(self.workload, rows) for table, rows in enumerate(self._tables)
        }
        self._weights = [self._trained[table].leaf for table in self.workload.feature_tables]

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        self._begin_backward(gradient)
        by_feature = batch.indices.tensor_split(batch.offset_per_feature[1:-1])
        lookups = {
            table: torch.cat([by_feature[feature] for feature in features] or [batch.indices[:0]])
            for table, features in zip(self._trained.values(), self._features_by_table, strict=True)
        }
        self._weight_gradients = self._step(output, gradient, lookups, self._sample_weights)

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        self._check_gradients()
        return self._tables[table].index_select(0, rows)

    def read_weight_gradients(self) -> torch.Tensor:
        return self._weight_gradients

    def regions(self) -> list[Region]:
        return self._step_regions()
