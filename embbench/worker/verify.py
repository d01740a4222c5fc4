"""Holds a backend's results against the float64 reference."""

import math
from collections.abc import Callable, Sequence

import torch

from embbench.backends.protocol import Backend
from embbench.backends.reference import Expected, Reference, Step, gradient_scale, rows_at
from embbench.backends.tables import TORCH_DTYPES
from embbench.workload.batches import HostBatch
from embbench.workload.layout import OutputLayout
from embbench.workload.spec import Workload

_GRADIENT_STRIDE = 64  # keeps every step's gradient aligned for vector loads


class WrongResultError(Exception):
    """The kernel ran, and what it computed is wrong."""


def batches_to_check(batches: int, phase: str, process: int) -> list[int]:
    """The first process checks every batch, and the others one each."""
    chosen = list(range(batches)) if process == 0 else [process % batches]
    # The first step of Adagrad or Adam says nothing about a gradient's size, so there are at least two.
    return chosen * 2 if phase == "backward" and len(chosen) == 1 else chosen


def check_output(
    workload: Workload, reference: Reference, batch: HostBatch, output: object
) -> None:
    layout = OutputLayout(workload, batch)
    dtype = TORCH_DTYPES[workload.output_dtype]
    if not isinstance(output, torch.Tensor):
        raise WrongResultError(f"forward returned {type(output).__name__}, not a tensor")
    if output.shape != layout.shape or output.dtype != dtype:
        raise WrongResultError(
            f"the output is {output.dtype} {list(output.shape)}, not {dtype} {list(layout.shape)}"
        )
    flat = output.detach().reshape(-1)
    for feature, dim in enumerate(workload.feature_dims):
        for expected in reference.output(batch, layout, feature):
            found = rows_at(flat, expected.places, dim)
            _compare(
                found,
                expected,
                f"feature {(workload.feature_names or range(workload.features))[feature]}, bag",
                expected.first.__add__,
            )


def check_rows(
    workload: Workload, reference: Reference, steps: Sequence[Step], backend: Backend
) -> None:
    for table, features in enumerate(workload.features_by_table()):
        for expected in reference.updated_rows(steps, table, features):
            found = backend.read_rows(table, expected.places).detach().to(expected.values)
            name = workload.table_names[table] if workload.table_names else table
            _compare(
                found,
                expected,
                f"after {len(steps)} steps table {name}, row",
                expected.places.__getitem__,
            )


def _compare(
    found: torch.Tensor, expected: Expected, place: str, number: Callable[[int], object]
) -> None:
    close = (found - expected.values).abs() <= expected.tolerance  # false for NaN too
    if not close.all():
        row, column = (~close).nonzero()[0].tolist()
        raise WrongResultError(
            f"{place} {number(row)}, column {column} is {found[row, column]:.6g}, "
            f"but the float64 reference gives {expected.values[row, column]:.6g}"
        )


class Gradients:
    """A different output gradient for every step, as windows on one buffer."""

    def __init__(
        self, workload: Workload, layouts: Sequence[OutputLayout], device: torch.device, steps: int
    ) -> None:
        elements = max(math.prod(layout.shape) for layout in layouts) + steps * _GRADIENT_STRIDE
        scale = gradient_scale(workload)
        self._buffer = torch.empty(
            elements, dtype=TORCH_DTYPES[workload.output_dtype], device=device
        )
        self._buffer.uniform_(-scale, scale, generator=torch.Generator(device).manual_seed(0))

    def window(self, layout: OutputLayout, step: int = 0) -> torch.Tensor:
        return self._buffer.narrow(0, step * _GRADIENT_STRIDE, math.prod(layout.shape)).view(
            layout.shape
        )

    def reverse(self) -> None:
        """Stepping there and back keeps the weights finite however long the timing runs."""
        self._buffer.neg_()
