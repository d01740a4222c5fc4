"""Hands a workload's timed batches to workers, which read no file and draw nothing."""

import io
import mmap
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from embbench.workload.batches import Batches, HostBatch, inputs_sha256
from embbench.workload.inputs import batch_counts, batches_of
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes

_ALIGNMENT = 64
_MOST_COPIED_NUMBERS = 2**14


class SharedBatches(Batches):
    """They lie in memory that has no name, and lasts as long as this object does in the process
    that made it. A worker maps that memory copy-on-write, so no kernel can change another's input.
    Small batches are simply copied, since a process may hold only so many open files.
    """

    def __init__(self, workload: Workload) -> None:
        file: BinaryIO = io.BytesIO()
        if numbers_in(workload) > _MOST_COPIED_NUMBERS:
            self._file = file = os.fdopen(os.memfd_create("embbench-batches"), "wb")
            self._path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        batches, lookups = batches_of(workload), []
        self._views = {}
        for step in batches.steps.numbers.tolist():
            batch = batches.batch(step)
            parts = batch.matrix, batch.offsets, batch.indices, batch.weights
            self._views[step] = [_write(file, part) for part in parts if part is not None]
            lookups.append(batch.lookups_by_cell())
        file.flush()
        self._copy = file.getvalue() if isinstance(file, io.BytesIO) else None
        self._digests: dict[tuple[tuple[int, ...], ...], str] = {}
        super().__init__(StepSizes(batches.steps.sizes, batches.steps.numbers, np.stack(lookups)))

    def batch(self, step: int) -> HostBatch:
        if self._copy:
            memory = mmap.mmap(-1, len(self._copy), access=mmap.ACCESS_COPY)  # which is aligned
            memory.write(self._copy)
        else:
            with open(self._path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return HostBatch(*(view(memory) for view in self._views[step]))

    def sha256(self, workload: Workload) -> str:
        """The digest of these batches and that workload's tables. It goes along to workers."""
        tables = workload.rows, workload.dim, workload.feature_tables
        if tables not in self._digests:
            self._digests[tables] = inputs_sha256(workload, list(map(self.batch, self._views)))
        return self._digests[tables]

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_file"}
        return object.__new__, (SharedBatches,), state


def _write(file: BinaryIO, array: np.ndarray) -> Callable[[mmap.mmap], Any]:
    """The result views the array in the file's memory."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    view = partial[np.ndarray](np.ndarray, array.shape, array.dtype.str, offset=file.tell())
    file.write(np.ascontiguousarray(array).data)
    return view


def numbers_in(workload: Workload) -> float:
    """At most how many offsets and indices its timed batches hold."""
    largest = max(bags.sum() + lookups.sum() for bags, lookups in batch_counts(workload))
    return float(largest * workload.batches)


def shared_batches(workload: Workload) -> SharedBatches:
    inputs = workload.inputs
    return inputs if isinstance(inputs, SharedBatches) else SharedBatches(workload)


def shared(workload: Workload) -> Workload:
    """The workload, with ids that go along when it is sent to a worker."""
    return replace(workload, inputs=shared_batches(workload))
