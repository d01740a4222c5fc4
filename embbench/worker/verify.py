"""Holds a backend's results against the float64 reference."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from embbench.backends.protocol import Backend
from embbench.backends.reference import Expected, Reference, Step, gradient_scale, rows_at
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.worker.kernel import Kernel, Lookup
from embbench.workload.batches import HostBatch, inputs_sha256
from embbench.workload.layout import OutputLayout
from embbench.workload.spec import Workload

_GRADIENT_STRIDE = 64  # keeps every step's gradient aligned for vector loads


class WrongResultError(Exception):
    """The kernel ran, and what it computed is wrong."""


def batches_to_check(batches: int, process: int) -> list[int]:
    """The first process checks every batch, and the others one each."""
    return list(range(batches)) if process == 0 else [process % batches]


class Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._reference = Reference(kernel.workload, kernel.tables, kernel.device)
        self._gradients: Gradients | None = None

    def _chosen(self, process: int) -> list[int]:
        numbers = batches_to_check(len(self._kernel.batches), process)
        return [number for number in numbers if self._kernel.has_bags(number)]

    @contextmanager
    def _inputs_unchanged(self) -> Iterator[None]:
        before = inputs_sha256(self._kernel.workload, self._kernel.host_batches)
        yield
        if inputs_sha256(self._kernel.workload, self._kernel.host_batches) != before:
            raise WrongResultError("the backend changed its inputs")

    def check_inference(self, process: int) -> None:
        kernel = self._kernel
        with self._inputs_unchanged():
            for number in self._chosen(process):
                decoy = self._decoy_output(number) if process == number == 0 else None
                output = kernel.backend.forward(kernel.batches[number])
                try:
                    self._check_output(number, output)
                except WrongResultError as error:
                    if output is decoy and isinstance(output, torch.Tensor):
                        hint = "is an earlier call's output being reused?"
                        raise WrongResultError(f"{error}; {hint}") from None
                    raise

    def _decoy_output(self, number: int) -> object:
        """A call with other indices in the same memory, after which a cache goes wrong."""
        first = self._kernel.batches[number].indices[:4096]
        real = first.clone()
        first.zero_()
        output = self._kernel.backend.forward(self._kernel.batches[number])
        first.copy_(real)
        return output

    def _check_output(self, number: int, output: object) -> None:
        kernel = self._kernel
        check_output(kernel.workload, self._reference, kernel.host_batches[number], output)

    def check_training(self, process: int) -> None:
        if self._gradients:  # an earlier phase of this process made the same passes
            return
        kernel, chosen = self._kernel, self._chosen(process)
        if len(chosen) == 1:  # one step says nothing about the optimizer's state
            chosen *= 2
        self._gradients = Gradients(kernel.workload, kernel.layouts, kernel.device, len(chosen))
        kernel.backend.start_training()
        steps = []
        with self._inputs_unchanged():
            for step, number in enumerate(chosen):
                gradient = self._gradients.window(kernel.layouts[number], step)
                output = kernel.backend.forward(kernel.batches[number])
                if step == 0:
                    self._check_output(number, output)
                kernel.backend.backward(kernel.batches[number], output, gradient.clone())
                steps.append(Step(kernel.host_batches[number], kernel.layouts[number], gradient))
            check_rows(kernel.workload, self._reference, steps, kernel.backend)

    def lookup(self, number: int, trains: bool) -> Lookup | None:
        kernel = self._kernel
        if not kernel.has_bags(number):
            return None
        lookup = Lookup(kernel.backend, kernel.batches[number])
        if trains and self._gradients:
            if number == 0:
                self._gradients.reverse()
            lookup.gradient = self._gradients.window(kernel.layouts[number])
        return lookup


def check_first_output(
    workload: Workload, tables: Tables, batch: HostBatch, output: torch.Tensor
) -> None:
    check_output(workload, Reference(workload, tables, output.device), batch, output)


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
