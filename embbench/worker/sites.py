"""Where a kernel runs: alone in its process, or as one of several ranks."""

from typing import Protocol

import torch

from embbench.backends.tables import Tables
from embbench.sources.traces.replay import load_batches
from embbench.worker.clocks.clock import Clock, Stopwatch
from embbench.worker.clocks.core_waits import seconds_without_waits
from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.loading import load_backend
from embbench.worker.messages import Job
from embbench.worker.phases import Iteration


class Site(Protocol):
    kernel: LoadedBackend | None  # None on a rank that owns no table
    batches: int
    stopwatch: Stopwatch

    def now(self) -> float:
        """Seconds on a clock that all ranks agree on."""

    def check_exchange(self, process: int) -> None:
        """Verify what is done to the kernel's output on its way to its reader."""

    def iteration(self, number: int, lookup: Lookup | None, trains: bool) -> Iteration: ...


class SingleProcess:
    def __init__(self, job: Job, device: torch.device, clock: Clock) -> None:
        workload = job.workload
        batches = load_batches(workload)
        tables = Tables(workload, device)
        self.kernel: LoadedBackend | None = LoadedBackend(
            load_backend(job.target), workload, tables, batches, device
        )
        self.batches = len(batches)
        self.stopwatch: Stopwatch = clock

    def now(self) -> float:
        # Without waits for a core, or a crowded machine would get a shorter warm-up and fewer
        # samples, and so colder caches.
        return seconds_without_waits()

    def check_exchange(self, process: int) -> None:
        """The output goes nowhere."""

    def iteration(self, number: int, lookup: Lookup | None, trains: bool) -> Iteration:
        assert lookup, "a whole workload has bags in every batch"
        return lookup
