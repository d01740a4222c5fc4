"""Stopwatches for calls that all ranks start together, and that are timed stage by stage."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter_ns
from typing import TypeVar

import torch

from embbench.worker.clocks.clock import Call, Clock, Sample
from embbench.worker.clocks.core_waits import process_cpu_ns, waits_by_thread_ns
from embbench.worker.distributed.collectives import Group
from embbench.worker.distributed.timeline import Reading, stage_times_us

T = TypeVar("T")


class Stages:
    def __init__(self, clock: Clock, unflushed: Clock, group: Group) -> None:
        self._clock = clock
        self._unflushed = unflushed
        self._group = group
        self._stages: list[str] = []
        self._readings: list[Reading] = []

    def time(self, call: Call) -> Sample:
        self._stages, self._readings = [], []
        self._begin()
        call()
        times_us = self._times_us()
        return Sample(sum(times_us.values()), stages_us=times_us)

    def run(self, stage: str, call: Callable[[], T]) -> T:
        results: list[T] = []
        self._readings.append(self._read(stage, lambda: results.append(call())))
        self._stages.append(stage)
        return results[0]

    def probes(self) -> dict[str, float]:
        return self._unflushed.probes()

    def _begin(self) -> None:
        self._group.wait_for_all()

    def _read(self, stage: str, call: Call) -> Reading:
        """A cold cache is flushed once in a call, before its first lookup."""
        flushes = stage == "lookup" and stage not in self._stages
        return Reading((self._clock if flushes else self._unflushed).time(call).elapsed_us)

    def _times_us(self) -> dict[str, float]:
        times_us: dict[str, float] = defaultdict(float)
        for stage, reading in zip(self._stages, self._readings, strict=True):
            times_us[stage] += reading.elapsed_us
        return dict(times_us)


class CpuStages(Stages):
    """Takes off the time that any rank waited for a core."""

    _waited_ns = 0

    def _begin(self) -> None:
        self._new_waits_us()  # before the barrier, since a rank that wakes late holds the others up
        super()._begin()

    def _read(self, stage: str, call: Call) -> Reading:
        if stage == "lookup":
            reading = super()._read(stage, call)
            self._new_waits_us()
            return reading
        computed_before, start = process_cpu_ns(), perf_counter_ns()
        call()
        elapsed_ns, computed_ns = perf_counter_ns() - start, process_cpu_ns() - computed_before
        return Reading(elapsed_ns / 1000, self._new_waits_us(), computed_ns / 1000)

    def _new_waits_us(self) -> float:
        before, self._waited_ns = self._waited_ns, sum(waits_by_thread_ns().values())
        return max(0, self._waited_ns - before) / 1000

    def _times_us(self) -> dict[str, float]:
        everyone = self._group.gather(torch.tensor(self._readings, dtype=torch.float64)).tolist()
        by_rank = [[Reading(*reading) for reading in readings] for readings in everyone]
        return stage_times_us(self._stages, by_rank, self._group.rank)
