"""Finds a backward pass that returns before its update is done.

A kernel may hand the update to a native thread or another process, or keep it for its next call.
Its answers stay right if it catches up before any row is read. But then the first read after
backward takes much longer than a second one, however the work was put off.

Such a kernel is timed with those reads as part of its backward. One that still leaves work for its
next forward pass has no backward time that we could trust, and fails.

A kernel could also finish at once whenever it notices a check, and put its work off only in the
samples. So the step that is checked comes after steps that are not, and must not take much longer
than the samples did.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from embbench.errors import UnfairKernelError
from embbench.units import duration
from embbench.worker.clocks.clock import Call, Clock
from embbench.worker.clocks.cpu import elapsed_us
from embbench.worker.clocks.cuda import wait_for
from embbench.worker.clocks.host_time import PoolWatch
from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.phases import PHASES, Phase

NewLookup = Callable[[], AbstractContextManager[Lookup]]

_MOST_TABLES = 8
# A hiccup can slow one reading, so every try must agree.
_TRIES_TO_CHARGE, _TRIES_TO_FAIL = 5, 20
# An honest kernel's first read is slower too, since backward has pushed its code out of the caches.
_COLD_READ_US = 100.0
# A machine's own speed can change by half between the samples and the check.
_MOST_OVER_THE_SAMPLES = 3
_MOST_UNREAD_STEPS = 32


@dataclass(frozen=True)
class _Try:
    timed_us: float
    first_read_us: float  # after the step
    second_read_us: float

    def leaves_work_to_reads(self, margin: float = 1) -> bool:
        honest_us = 0.25 * self.timed_us + 3 * self.second_read_us + _COLD_READ_US
        return self.first_read_us > margin * honest_us


class DeferredWork:
    def __init__(self, kernel: LoadedBackend, new_lookup: NewLookup) -> None:
        """`new_lookup` gives a training step on the first batch, and the reference follows."""
        self._kernel = kernel
        self._inputs = kernel.inputs[0]
        self._new_lookup = new_lookup
        first_rows = {
            table: self._inputs.ids_of(feature)[:1].to(torch.int64, copy=True)
            for feature, table in enumerate(kernel.workload.feature_tables)
            if self._inputs.has_lookups(feature)
        }
        self._reads = list(first_rows.items())[-_MOST_TABLES:]
        self.charged: list[tuple[int, torch.Tensor]] = []  # reads that are timed with backward

    def charge(self) -> None:
        """Finds out whether the kernel finishes its update when rows are read."""
        tries = (self._try(PHASES["backward"], self._time) for _ in range(_TRIES_TO_CHARGE))
        if not self.charged and all(step.leaves_work_to_reads() for step in tries):
            self.charged = self._reads

    def check_none_is_left(self, phase: Phase, clock: Clock, samples_us: list[float]) -> None:
        """`samples_us` are the phase's on that clock, and of that batch."""
        why_unfinished = partial(self._why_unfinished, phase, clock, median(samples_us))
        if not why_unfinished():
            return
        pool = PoolWatch(torch.get_num_threads())
        with pool.watching():
            for _ in range(_TRIES_TO_FAIL):
                for _ in range(min(len(samples_us), _MOST_UNREAD_STEPS)):
                    with self._new_lookup() as lookup:
                        phase.prepare(lookup)()
                if not (reason := why_unfinished()):
                    break
        pool.check()  # if its threads were starved, the machine is to blame
        if reason:
            raise UnfairKernelError(f"{reason}. Finish the update inside backward")

    def _why_unfinished(self, phase: Phase, clock: Clock, usual_us: float) -> str | None:
        step = self._try(phase, lambda call: clock.time(call).elapsed_us)
        first_us = second_us = 0.0  # of the next two forward passes, unless the phase times those
        if phase.untimed:
            forward = partial(self._kernel.backend.forward, self._inputs.batch)
            first_us, second_us = self._time(forward), self._time(forward)
        leaves_work_to_forward = first_us > step.timed_us + 1.5 * second_us + _COLD_READ_US
        # The margin keeps a kernel that was just short of being charged from failing here.
        if step.leaves_work_to_reads(margin=2) or leaves_work_to_forward:
            left_us = first_us - second_us + step.first_read_us - step.second_read_us
            return (
                f"{phase.name} returned after {duration(step.timed_us)}, and left about "
                f"{duration(left_us)} of work to the next call"
            )
        if step.timed_us > _MOST_OVER_THE_SAMPLES * usual_us + _COLD_READ_US:
            return (
                f"{phase.name} took {duration(usual_us)} in the samples, but "
                f"{duration(step.timed_us)} whenever its rows were read afterwards"
            )
        return None

    def _try(self, phase: Phase, time_us: Callable[[Call], float]) -> _Try:
        with self._new_lookup() as lookup:
            call = phase.prepare(lookup)
            wait_for(self._kernel.device)
            timed_us = time_us(call)

        def read() -> None:
            # Freeing the step's tensors could start work too.
            lookup.output = lookup.gradient = torch.empty(0)
            lookup.batch = self._inputs.batch
            for table, rows in self._reads:
                self._kernel.backend.read_rows(table, rows)

        return _Try(timed_us, self._time(read), self._time(read))

    def _time(self, call: Call) -> float:
        def to_its_end() -> None:
            call()
            wait_for(self._kernel.device)

        return elapsed_us(to_its_end)
