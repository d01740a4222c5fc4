"""The two kinds of function as backends. All that these add around the function is timed."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from embbench.backends.function import trial
from embbench.backends.function.signature import KernelFunction
from embbench.backends.function.training import (
    TrainedTable,
    differentiate,
    joined,
    leaf_of,
    plain_tensor,
)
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
            leaves = workload.feature_tables if cls.function.takes_batch else range(workload.tables)
            return scratch + element * sum(workload.rows[t] * workload.dim[t] for t in leaves)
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

    def _clip(self, gradient: torch.Tensor) -> None:
        if bound := self.workload.max_gradient:
            gradient.clamp_(-bound, bound)

    def _differentiate(
        self,
        output: torch.Tensor,
        gradient: torch.Tensor,
        leaves: list[torch.Tensor],
        sample_weights: torch.Tensor | None,
    ) -> tuple[list[torch.Tensor | None], torch.Tensor]:
        """The gradients of one call's leaves, and that of its per-sample weights, which is empty
        unless it was asked for.
        """
        if sample_weights is None or not sample_weights.requires_grad:
            return differentiate(output, leaves, gradient), _NOTHING
        *of_leaves, of_weights = differentiate(output, [*leaves, sample_weights], gradient)
        return of_leaves, torch.zeros_like(sample_weights) if of_weights is None else of_weights

    def regions(self) -> list[Region]:
        steps = [region for table in self._trained.values() for region in table.regions()]
        return super().regions() + steps


class _BagFunction(_Function, TorchBag):
    """The torch backend, with the function in the place of embedding_bag."""

    def forward(self, batch: Batch) -> torch.Tensor:
        self._calls: list[tuple[Lookups, torch.Tensor]] = []  # for each group, while training
        return super().forward(batch)

    def _pool(self, group: Group, part: Lookups) -> torch.Tensor:
        weight = self._leaves[group.dim] if self._trained else group.weights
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
        self._leaves = {dim: leaf_of(group.weights) for dim, group in self._groups.items()}

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        self._clip(gradient)
        calls, self._calls = self._calls, []
        matrix = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
        gradients = self._by_group(gradient, matrix, [part for part, _ in calls])
        by_group = []
        for dim, (part, pooled), per_bag in zip(self._groups, calls, gradients, strict=True):
            of_rows, of_weights = self._differentiate(
                pooled, per_bag.view(pooled.shape), [self._leaves[dim]], part.weights
            )
            self._trained[dim].step(of_rows, part.rows)
            by_group.append(of_weights)
            del of_rows  # before the next group's are made
        if self.workload.weight_gradients:
            self._weight_gradients = self._in_input_order(batch, by_group)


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
        self._weights = [leaf_of(weights) for weights in self._weights]

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        self._clip(gradient)
        gradients, self._weight_gradients = self._differentiate(
            output, gradient, self._weights, self._sample_weights
        )
        lookups = batch.indices.tensor_split(batch.offset_per_feature[1:-1])
        for table, features in enumerate(self._features_by_table):
            if features:
                rows = joined([lookups[feature] for feature in features])
                self._trained[table].step([gradients[feature] for feature in features], rows)

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        return self._tables[table].index_select(0, rows)

    def read_weight_gradients(self) -> torch.Tensor:
        return self._weight_gradients
