"""The float64 reference: what a kernel should return, and how far rounding may take it from that.

Work is done in pieces and only on rows that are looked up, so memory does not grow with the tables.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from embbench.backends.tables import Tables
from embbench.workload.batches import HostBatch
from embbench.workload.draws import Ints
from embbench.workload.layout import OutputLayout
from embbench.workload.spec import Workload

_ULP = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
_UNTOUCHED_ROWS = 64


@dataclass(frozen=True)
class Expected:
    """Some rows of an output or of a table."""

    first: int  # the first one's number among its feature's bags; 0 for table rows
    places: torch.Tensor  # start in the flattened output, or row in the table
    values: torch.Tensor
    tolerance: torch.Tensor


@dataclass(frozen=True)
class Step:
    batch: HostBatch
    layout: OutputLayout
    gradient: torch.Tensor


@dataclass(frozen=True)
class _Contributions:
    """One step's lookups in one table, sorted by row."""

    rows: Ints
    gradient_starts: Ints
    factors: np.ndarray
    gradient: torch.Tensor
    noise: float  # what rounding may add to a row's gradient, for each lookup of factor 1


def rows_at(tensor: torch.Tensor, starts: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.reshape(-1).unfold(0, dim, 1).index_select(0, starts).double()


class Reference:
    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        self._workload = workload
        self._tables = tables
        self._device = device
        self._piece_elements = 2**17 if device.type == "cpu" else 2**23

    def output(self, batch: HostBatch, layout: OutputLayout, feature: int) -> Iterator[Expected]:
        table, offsets = self._workload.feature_tables[feature], layout.row_offsets(feature)
        piece = self._piece_rows(table)
        starts = layout.row_starts(feature)
        for first in range(0, len(starts), piece):
            bounds = offsets[first : first + piece + 1]
            lengths = self._tensor(np.diff(bounds)).double().unsqueeze(1)
            sums = lengths.new_zeros(len(lengths), self._workload.dim[table])
            for start in range(bounds[0], bounds[-1], piece):
                span = np.arange(start, min(start + piece, bounds[-1]))
                rows = self._tables.exact_rows(table, self._tensor(batch.indices[span]))
                if batch.weights is not None:
                    rows *= self._tensor(batch.weights[span]).unsqueeze(1)
                sums.index_add_(
                    0, self._tensor(np.searchsorted(bounds, span, side="right") - 1), rows
                )
            tolerance = self._sum_tolerance(batch, bounds, sums, lengths)
            divisor = lengths.clamp(min=1) if self._workload.pooling == "mean" else 1
            yield Expected(
                first,
                self._tensor(starts[first : first + piece]),
                sums / divisor,
                tolerance / divisor,
            )

    def _sum_tolerance(
        self, batch: HostBatch, bounds: Ints, sums: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        workload = self._workload
        # embedding_bag returns, and weighs, in the table's own type, so the coarser type sets the
        # precision. Quantised rows may be unpacked in fp16.
        coarse = max(_ULP.get(workload.weights_dtype, _ULP["fp16"]), _ULP[workload.output_dtype])
        term = (
            1.0
            if batch.weights is None
            else np.abs(batch.weights[bounds[0] : bounds[-1]]).max(initial=1.0)
        )
        root = lengths.sqrt()
        return sums.abs() * (coarse + 2 * _ULP["fp32"] * root) + float(term) * root * (
            coarse + _ULP["fp32"] * lengths
        )

    def updated_rows(
        self, steps: Sequence[Step], table: int, features: Sequence[int]
    ) -> Iterator[Expected]:
        """The rows that `steps` touch, and a few that they must leave alone, afterwards."""
        each_step = [self._contributions(step, features) for step in steps]
        bystanders = np.linspace(0, self._workload.rows[table] - 1, _UNTOUCHED_ROWS).astype(
            np.int64
        )
        checked = np.sort(np.concatenate([bystanders, *(step.rows for step in each_step)]))
        checked = checked[np.diff(checked, prepend=-1) > 0]
        piece = self._piece_rows(table)
        for start in range(0, len(checked), piece):
            yield self._train(table, checked[start : start + piece], each_step)

    def _contributions(self, step: Step, features: Sequence[int]) -> _Contributions:
        batch = step.batch
        lengths = np.concatenate(
            [np.diff(step.layout.row_offsets(feature)) for feature in features]
        )
        rows = np.concatenate([batch.indices[batch.span_of(feature)] for feature in features])
        starts = np.repeat(
            np.concatenate([step.layout.row_starts(feature) for feature in features]), lengths
        )
        factors = np.ones(len(rows))
        if batch.weights is not None:
            factors *= np.concatenate(
                [batch.weights[batch.span_of(feature)] for feature in features]
            )
        if self._workload.pooling == "mean":
            factors /= np.repeat(lengths, lengths)
        noise = 8 * _ULP["fp32"] * math.sqrt(lengths.max(initial=0))
        if (
            self._workload.pooling == "mean"
        ):  # FBGEMM's CUDA kernel stores the divided gradient in the output's type
            noise += _ULP[self._workload.output_dtype] / 2
        noise *= gradient_scale(self._workload)
        order = np.argsort(rows)
        return _Contributions(
            rows[order], starts[order], factors[order], step.gradient, float(noise)
        )

    def _train(self, table: int, rows: Ints, each_step: Sequence[_Contributions]) -> Expected:
        places = self._tensor(rows)
        weights = self._tables.exact_rows(table, places)
        tolerance = torch.zeros_like(weights)
        optimizer = _Optimizer(self._workload.optimizer, weights)
        for step in each_step:
            touched, lookups, gradient = self._row_gradients(table, rows, step)
            direction, divisor = optimizer.step(touched, gradient)
            moved = weights[touched] - LEARNING_RATE * direction / divisor
            weights[touched] = moved
            # A whole unit in the last place, since FBGEMM rounds stochastically; then the
            # gradient's own error.
            rounding = (moved.abs() + 1) * (_ULP[self._workload.weights_dtype] + 64 * _ULP["fp32"])
            tolerance[touched] += rounding + 2 * LEARNING_RATE * step.noise * lookups / divisor
        return Expected(0, places, weights, tolerance)

    def _row_gradients(
        self, table: int, rows: Ints, step: _Contributions
    ) -> tuple[torch.Tensor, ...]:
        """Which of `rows` the step touches, how often (by weight), and their gradients summed over
        duplicates.
        """
        begin, end = np.searchsorted(step.rows, [rows[0], rows[-1] + 1])
        touched, slots = np.unique(step.rows[begin:end], return_inverse=True)
        lookups = np.bincount(slots, np.abs(step.factors[begin:end]))
        dim, piece = self._workload.dim[table], self._piece_rows(table)
        summed = torch.zeros(len(touched), dim, dtype=torch.float64, device=self._device)
        for start in range(begin, end, piece):
            span = slice(start, min(start + piece, end))
            terms = rows_at(step.gradient, self._tensor(step.gradient_starts[span]), dim)
            terms *= self._tensor(step.factors[span]).unsqueeze(1)
            summed.index_add_(0, self._tensor(slots[span.start - begin : span.stop - begin]), terms)
        return (
            self._tensor(np.searchsorted(rows, touched)),
            self._tensor(lookups).double().unsqueeze(1),
            summed,
        )

    def _piece_rows(self, table: int) -> int:
        return max(1, self._piece_elements // self._workload.dim[table])

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def gradient_scale(workload: Workload) -> float:
    """The largest gradient value.

    Mean pooling divides it by the bag size, which would hide the step in 16 bits.
    """
    return min(1024.0, max(1.0, *workload.bag_size)) if workload.pooling == "mean" else 1.0


class _Optimizer:
    """Each step moves a row by -LEARNING_RATE * direction / divisor."""

    def __init__(self, name: str, weights: torch.Tensor) -> None:
        self._name = name
        self._steps = 0
        self._first = torch.zeros_like(weights if name == "adam" else weights[:, :1])
        self._second = torch.zeros_like(self._first)

    def step(
        self, touched: torch.Tensor, gradient: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        self._steps += 1
        if self._name == "sgd":
            return gradient, 1.0
        if self._name == "rowwise-adagrad":
            self._second[touched] += gradient.square().mean(dim=1, keepdim=True)
            return gradient, self._second[touched].sqrt() + EPSILON
        beta1, beta2 = ADAM_BETAS
        self._first[touched] = beta1 * self._first[touched] + (1 - beta1) * gradient
        self._second[touched] = beta2 * self._second[touched] + (1 - beta2) * gradient.square()
        divisor = (self._second[touched] / (1 - beta2**self._steps)).sqrt() + EPSILON
        return self._first[touched] / (1 - beta1**self._steps), divisor
