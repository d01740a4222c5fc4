"""One rank of `dist`, which makes all of its calls in each step.

    forward    lookups, wait for the other ranks, exchanges
    backward   exchanges, updates, wait, all-reduces

A call that a model makes in only some steps is made in all of them here, and its time counts by its
frequency. A median would otherwise count it always or never.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeVar

import torch

from embbench.worker.clocks.clock import Call, Clock, Sample
from embbench.worker.clocks.devices import clock_for
from embbench.worker.clocks.host_time import process_cpu_ns, process_wait_ns
from embbench.worker.exchanges import (
    AllReduce,
    AllToAll,
    Group,
    ReduceScatter,
    Route,
    route_of,
)
from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.loading import load_backend
from embbench.worker.messages import Membership, Task
from embbench.worker.phases import Iteration, trains
from embbench.worker.verify.tolerance import WrongResultError
from embbench.workload.inputs import batches_of, timed_batches
from embbench.workload.model import DATA_PARALLEL, ROW_WISE
from embbench.workload.spec import FLOAT_DTYPES

T = TypeVar("T")


class Rank:
    def __init__(self, task: Task, member: Membership, device: torch.device, clock: Clock) -> None:
        self.batches = count = len(batches_of(task.workload).steps)
        backend = load_backend(task.target)
        self.kernels: list[LoadedBackend] = []
        for call in member.calls:
            batches = (timed_batches(call) * count)[:count]  # a rare call has fewer
            self.kernels.append(LoadedBackend(backend, call, batches, device))
        self.routes = list(map(route_of, member.calls))
        self.group = group = Group(member, device, task.settings.timeout_s)
        self.now = group.wait_for_all

        # Every rank goes through all the calls in one order, so that their collectives meet.
        routes, copies, frequencies = defaultdict(list), defaultdict(list), set()
        for call in chain(*group.gather(member.calls)):
            frequencies.add((route := route_of(call)).frequency)
            if route.sharding != DATA_PARALLEL:
                group.form(route.readers)
                routes[route].append(call)
            elif trains(task.phases) and call.weights_dtype in FLOAT_DTYPES:  # no others train
                copies[route.module, call.weights_dtype].append(call)
        self.all_reduces = [AllReduce(calls, device) for calls in copies.values()]
        self._exchanges: list[list[AllToAll]] = [[] for _ in range(count)]
        for number, exchanges in enumerate(self._exchanges):
            inputs = [kernel.inputs[number] for kernel in self.kernels]
            for route, calls in routes.items():
                kind = ReduceScatter if route.sharding == ROW_WISE and route.is_pooled else AllToAll
                if group.rank in route.readers:
                    exchanges.append(kind(route, calls, self.on(route, inputs), number, group))
        kind_of_stages = CpuStages if device.type == "cpu" else Stages
        self.stopwatch = kind_of_stages(clock, group, sorted(frequencies), task.settings.threads)
        self.check_exchange()

    def on(self, route: Route, of_calls: Sequence[T]) -> list[T]:
        """Given something for each of this rank's calls, picks those on a route."""
        return [each for each, its in zip(of_calls, self.routes, strict=True) if its == route]

    def check_exchange(self) -> None:
        with self.group.collective():
            every: Iterable[AllToAll | AllReduce] = chain(*self._exchanges, self.all_reduces)
            wrong = [exchange.route.sharding for exchange in every if not exchange.is_right()]
        if wrong:
            raise WrongResultError(f"the exchange for the {wrong[0]} tables gave other values")

    def iteration(self, number: int, lookups: Sequence[Lookup], trains: bool) -> Iteration:
        return _Step(self, lookups, self._exchanges[number])


@dataclass
class _Step:
    """What has arrived goes back as the gradient. A kernel then takes the gradient that its
    reference follows, which costs the same.
    """

    rank: Rank
    lookups: Sequence[Lookup]
    exchanges: list[AllToAll]
    arrived: dict[AllToAll, torch.Tensor] = field(default_factory=dict)

    def forward(self) -> None:
        self._look_up(Lookup.forward)
        self._exchange(self._send, self.exchanges)

    def backward(self) -> None:
        self._exchange(lambda exchange: exchange.backward(self.arrived[exchange]), self.exchanges)
        self._look_up(Lookup.backward)
        if self.rank.all_reduces:
            self._exchange(AllReduce.backward, self.rank.all_reduces)

    def _look_up(self, act: Callable[[Lookup], None]) -> None:
        self.rank.stopwatch.run("lookup", act, self.lookups, self.rank.routes)
        self.rank.stopwatch.wait()

    def _exchange(self, act: Callable[[Any], object], exchanges: Sequence[Any]) -> None:
        with self.rank.group.collective():  # as one, since replicas may differ in their number
            self.rank.stopwatch.run("exchange", act, exchanges, [each.route for each in exchanges])

    def _send(self, exchange: AllToAll) -> None:
        outputs = [lookup.output for lookup in self.rank.on(exchange.route, self.lookups)]
        self.arrived[exchange] = exchange.forward(outputs, exchange.route.dtype)


class StageTime(NamedTuple):
    """One stage on one rank."""

    elapsed_us: float  # only a lookup's is already without its waits
    waited_us: float = 0.0  # for a core, by all threads, since the end of the stage before
    computed_us: float = 0.0


class Stages:
    """A stopwatch for calls that all ranks start together, and that are timed stage by stage."""

    def __init__(
        self, clock: Clock, group: Group, frequencies: Sequence[float], cores: int
    ) -> None:
        """`frequencies` are those of all ranks' calls, so that every rank has the same stages."""
        self._clock, self._group, self._frequencies = clock, group, frequencies
        self._unflushed = clock_for(group.device, "warm", watched=False, cores=cores)
        self.probes = self._unflushed.probes

    def time(self, call: Call) -> Sample:
        self._stages: list[str] = []
        self._readings: list[StageTime] = []
        self._begin()
        call()
        by_rank = self._group.gather(self._readings)
        times_us = stage_times_us(self._stages, by_rank, self._group.rank)
        return Sample(sum(times_us.values()), stages_us=times_us)

    def run(
        self, stage: str, act: Callable[[T], object], items: Sequence[T], routes: Sequence[Route]
    ) -> None:
        """Acts on each item, whose time counts by the frequency of its route."""
        for frequency in self._frequencies:
            chosen = list(compress(items, (route.frequency == frequency for route in routes)))
            self._add(stage, partial(list, map(act, chosen)), frequency)

    def wait(self) -> None:
        self._add("waiting", self._group.wait_for_all, 1)

    def _add(self, stage: str, call: Call, weight: float) -> None:
        self._readings.append(StageTime(*(weight * time_us for time_us in self._read(stage, call))))
        self._stages.append(stage)

    def _begin(self) -> None:
        self._group.wait_for_all()

    def _read(self, stage: str, call: Call) -> StageTime:
        """A cold cache is flushed once in a call, before its first lookup."""
        flushes = stage == "lookup" and stage not in self._stages
        return StageTime((self._clock if flushes else self._unflushed).time(call).elapsed_us)


class CpuStages(Stages):
    """Takes off the time that any rank waited for a core."""

    _waited_ns = 0

    def _begin(self) -> None:
        self._new_waits_us()  # before the barrier, since a rank that wakes late holds the others up
        super()._begin()

    def _read(self, stage: str, call: Call) -> StageTime:
        if stage == "lookup":
            reading = super()._read(stage, call)
            self._new_waits_us()
            return reading
        computed_before, start = process_cpu_ns(), perf_counter_ns()
        result = call()
        elapsed_ns, computed_ns = perf_counter_ns() - start, process_cpu_ns() - computed_before
        del result  # freed off the clock
        return StageTime(elapsed_ns / 1000, self._new_waits_us(), computed_ns / 1000)

    def _new_waits_us(self) -> float:
        before, self._waited_ns = self._waited_ns, process_wait_ns()
        return max(0, self._waited_ns - before) / 1000


def stage_times_us(
    stages: Sequence[str], by_rank: Sequence[Sequence[StageTime]], rank: int
) -> dict[str, float]:
    """A call's stages on one rank, laid out again from the readings of all.

    A rank waits for the others' lookups as they really ran: with the rare calls in full, a flush of
    the cache before them, and on a CPU any waits for a core. None of that is to be counted.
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


def _without_waits(readings: Sequence[StageTime]) -> list[float]:
    """Any rank's wait holds up a collective. Waits overlap, so a rank's CPU time is the floor."""
    waited_us = sum(reading.waited_us for reading in readings)
    return [
        max(reading.elapsed_us - waited_us, min(reading.computed_us, reading.elapsed_us))
        for reading in readings
    ]
