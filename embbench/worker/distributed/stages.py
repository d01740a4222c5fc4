"""A stopwatch for calls that all ranks start together, and that are timed stage by stage."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from embbench.worker.clocks.clock import Call, Clock, Sample
from embbench.worker.distributed.collectives import Group

T = TypeVar("T")


class Stages:
    def __init__(self, clock: Clock, unflushed: Clock, exchanges: Clock, group: Group) -> None:
        """The first two time lookups. `exchanges` lets the collectives use threads of their own."""
        self._clock = clock
        self._unflushed = unflushed
        self._exchanges = exchanges
        self._group = group
        self._times_us: dict[str, float] = defaultdict(float)

    def time(self, call: Call) -> Sample:
        self._times_us = defaultdict(float)
        self._group.wait_for_all()
        call()
        return Sample(sum(self._times_us.values()), stages_us=dict(self._times_us))

    def run(self, stage: str, call: Callable[[], T]) -> T:
        """A cold cache is flushed once in a call, before its first lookup."""
        clock = self._exchanges
        if stage == "lookup":
            clock = self._unflushed if stage in self._times_us else self._clock
        results: list[T] = []
        self._times_us[stage] += clock.time(lambda: results.append(call())).elapsed_us
        return results[0]

    def probes(self) -> dict[str, float]:
        return self._unflushed.probes()
