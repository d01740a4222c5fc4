"""Finds a backward pass that returns before its update is done.

A kernel may hand the update to a native thread or another process, or keep it for its next call.
Its answers stay right if it catches up before any row is read. But then the first read after
backward takes much longer than a second one, however the work was put off.

Such a kernel is timed with those reads as part of its backward. One that still leaves work for its
next forward pass has no backward time that we could trust, and fails.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from embbench.errors import UserError
from embbench.units import duration
from embbench.worker.clocks.clock import Call
from embbench.worker.clocks.cpu import elapsed_us
from embbench.worker.clocks.cuda import wait_for
from embbench.worker.kernel import LoadedBackend, Lookup

NewLookup = Callable[[], AbstractContextManager[Lookup]]

_MOST_TABLES = 8
# A hiccup can slow one reading, so every try must agree.
_TRIES = 5
# An honest kernel's first read is slower too, since backward has pushed its code out of the caches.
_COLD_READ_US = 100.0


class DeferredWork:
    def __init__(self, kernel: LoadedBackend, number: int, new_lookup: NewLookup) -> None:
        """`new_lookup` gives a training step on batch `number`, which the reference follows."""
        self._kernel = kernel
        self._new_lookup = new_lookup
        host, indices = kernel.host_batches[number], kernel.batches[number].indices
        starts = host.index_starts.tolist()
        first_rows = {
            table: indices[starts[feature] : starts[feature] + 1]
            for feature, table in enumerate(kernel.workload.feature_tables)
            if starts[feature] < starts[feature + 1]
        }
        tables = list(first_rows)[-_MOST_TABLES:]
        self._reads = [(table, first_rows[table].to(torch.int64, copy=True)) for table in tables]

    def reads_to_charge(self) -> list[tuple[int, torch.Tensor]]:
        """Empty unless the kernel finishes its update when rows are read."""
        if self._kernel.workload.placement == "uvm-cached":  # whose reads write the cache back
            return []
        for _ in range(_TRIES):
            backward_us, first_us, second_us = self._try(with_forward=False)
            if first_us <= 0.25 * backward_us + 3 * second_us + _COLD_READ_US:
                return []
        return self._reads

    def check_none_is_left(self, *, with_forward: bool) -> None:
        if self._kernel.workload.placement == "uvm-cached":
            return
        for _ in range(_TRIES):
            backward_us, first_us, second_us = self._try(with_forward)
            if first_us <= backward_us + 1.5 * second_us + _COLD_READ_US:
                return
        raise UserError(
            f"backward returned after {duration(backward_us)}, and left about "
            f"{duration(first_us - second_us)} of work to the next call. "
            "Finish the update inside backward"
        )

    def _try(self, with_forward: bool) -> tuple[float, float, float]:
        """The times of a backward pass, of the first read after it, and of a second read."""
        backend = self._kernel.backend
        with self._new_lookup() as lookup:
            self._time(lookup.forward)
            backward_us = self._time(lookup.backward)

        def read() -> None:
            lookup.output = lookup.gradient = torch.empty(0)  # freeing them could start work too
            for table, rows in self._reads:
                backend.read_rows(table, rows)
            if with_forward:
                backend.forward(lookup.batch)

        return backward_us, self._time(read), self._time(read)

    def _time(self, call: Call) -> float:
        def to_its_end() -> None:
            call()
            wait_for(self._kernel.device)

        return elapsed_us(to_its_end)
