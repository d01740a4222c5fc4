"""Stopwatches for calls that all ranks start together, and that are timed stage by stage."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import NamedTuple, TypeVar

import torch

from embbench.worker.clocks.clock import Call, Clock, Sample
from embbench.worker.clocks.core_waits import process_cpu_ns, waits_by_thread_ns
from embbench.worker.distributed.collectives import Group

T = TypeVar("T")


class Reading(NamedTuple):
    """One stage on one rank."""

    elapsed_us: float  # only a lookup's is already without its waits
    waited_us: float = 0.0  # for a core, by all threads, since the end of the stage before
    computed_us: float = 0.0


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


def stage_times_us(
    stages: Sequence[str], by_rank: Sequence[Sequence[Reading]], rank: int
) -> dict[str, float]:
    """A call's stages on one CPU rank, as long as they would take if every rank had its cores.

    A rank's waits for a core can be taken off its lookup. But the other ranks sleep through those
    waits inside the collectives, and no counter of theirs shows it. So the ranks share their
    readings, and each lays the stages out again.
    """
    ends_us = [0.0] * len(by_rank)
    by_stage_us: dict[str, float] = defaultdict(float)
    for stage, readings in zip(stages, zip(*by_rank, strict=True), strict=True):
        if stage == "lookup":
            times_us = [reading.elapsed_us for reading in readings]
        else:
            times_us = _without_waits(readings)
        if stage == "waiting":  # until the last rank arrives, and then for the barrier itself
            times_us = [max(ends_us) - end_us + min(times_us) for end_us in ends_us]
        ends_us = [end_us + time_us for end_us, time_us in zip(ends_us, times_us, strict=True)]
        by_stage_us[stage] += times_us[rank]
    return dict(by_stage_us)


def _without_waits(readings: Sequence[Reading]) -> list[float]:
    """Any rank's wait holds up a collective. Waits overlap, so a rank's CPU time is the floor."""
    waited_us = sum(reading.waited_us for reading in readings)
    return [
        max(reading.elapsed_us - waited_us, min(reading.computed_us, reading.elapsed_us))
        for reading in readings
    ]
