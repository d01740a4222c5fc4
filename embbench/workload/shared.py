"""Hands a workload's timed batches to workers, which read no file and draw nothing."""

import io
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from embbench.workload.batches import (
    Batches,
    FeatureInput,
    HostBatch,
    InverseIndices,
    inputs_sha256,
)
from embbench.workload.inputs import batch_counts, batches_of, typical_number
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes

_ALIGNMENT = 64
_MOST_COPIED_NUMBERS = 2**14


@dataclass(frozen=True)
class _Array:
    offset: int
    dtype: str
    shape: tuple[int, ...]


class SharedBatches(Batches):
    """They lie in memory that has no name, and lasts as long as this object does in the process
    that made it. A worker maps that memory copy-on-write, so no kernel can change another's input.
    Small batches are simply copied, since a process may hold only so many open files.
    """

    def __init__(self, batches: Batches, typical: int, is_small: bool) -> None:
        file: BinaryIO = io.BytesIO()
        if not is_small:
            self._file = file = os.fdopen(os.memfd_create("embbench-batches"), "wb")
            self._path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        self._arrays: dict[int, list[_Array]] = {}
        lookups = []
        for step in batches.steps.numbers.tolist():
            batch = batches.batch(step)
            parts = batch.matrix, batch.offsets, batch.indices, batch.weights
            self._arrays[step] = [_write(file, part) for part in parts if part is not None]
            lookups.append(batch.lookups_by_cell())
        file.flush()
        self.size_bytes = file.tell()
        self._copy = file.getvalue() if isinstance(file, io.BytesIO) else None
        self._digests: dict[tuple[tuple[int, ...], ...], str] = {}
        self._inverse = {typical: batches.inverse_indices(typical)}
        super().__init__(StepSizes(batches.steps.sizes, batches.steps.numbers, np.stack(lookups)))

    def batch(self, step: int) -> HostBatch:
        if self._copy:
            memory = mmap.mmap(-1, len(self._copy), access=mmap.ACCESS_COPY)  # which is aligned
            memory.write(self._copy)
        else:
            with open(self._path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        arrays: list[Any] = [
            np.ndarray(array.shape, array.dtype, memory, array.offset)
            for array in self._arrays[step]
        ]
        return HostBatch(*arrays)

    def features(self, step: int) -> Iterator[FeatureInput]:
        return self.batch(step).features()

    def inverse_indices(self, step: int) -> InverseIndices | None:
        return self._inverse.get(step)

    def sha256(self, workload: Workload) -> str:
        """The digest of these batches and that workload's tables. It goes along to workers."""
        tables = workload.rows, workload.dim, workload.feature_tables
        if tables not in self._digests:
            self._digests[tables] = inputs_sha256(workload, list(map(self.batch, self._arrays)))
        return self._digests[tables]

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_file"}
        return object.__new__, (SharedBatches,), state


def _write(file: BinaryIO, array: np.ndarray) -> _Array:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    place = _Array(file.tell(), array.dtype.str, array.shape)
    file.write(np.ascontiguousarray(array).data)
    return place


def numbers_in(workload: Workload) -> float:
    """At most how many offsets and indices its timed batches hold."""
    largest = max(bags.sum() + lookups.sum() for bags, lookups in batch_counts(workload))
    return float(largest * workload.batches)


def shared_batches(workload: Workload) -> SharedBatches:
    if isinstance(workload.inputs, SharedBatches):
        return workload.inputs
    is_small = numbers_in(workload) <= _MOST_COPIED_NUMBERS
    return SharedBatches(batches_of(workload), typical_number(workload), is_small)


def shared(workload: Workload) -> Workload:
    """The workload, with ids that go along when it is sent to a worker."""
    return replace(workload, inputs=shared_batches(workload))
