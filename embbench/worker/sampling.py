"""Takes samples: a warm-up by time, then whole rotations of the batches, with probes in between."""

import gc
from collections import defaultdict
from collections.abc import Callable
from statistics import median

from embbench.report.records import GpuActivity, RankTimes
from embbench.worker.clocks.clock import Sample
from embbench.worker.messages import Measurement, Measurements

_BLOCKS = 4
WARM_UP_SHARE = 0.25


class Sampler:
    def __init__(
        self,
        time_batch: Callable[[int], dict[str, Sample]],
        time_probes: Callable[[], dict[str, float]],
        batches: int,
        now: Callable[[], float],
    ) -> None:
        """`time_batch(number)` gives a sample of each phase, from one iteration on that batch."""
        self._time_batch = time_batch
        self._time_probes = time_probes
        self._batches = batches
        self._now = now
        self._iterations: list[dict[str, Sample]] = []
        self._probes: dict[str, list[float]] = defaultdict(list)

    def run(self, seconds: float, min_samples: int = 1, warmup_calls: int = 1) -> None:
        self.warm_up(seconds * WARM_UP_SHARE, warmup_calls)
        end = self._now() + seconds
        self.probe()
        while len(self._iterations) < min_samples or self._now() < end:
            block_end = min(end, self._now() + seconds / _BLOCKS)
            self.take(self._batches)
            while self._now() < block_end:
                self.take(self._batches)
            self.probe()

    def warm_up(self, seconds: float, min_calls: int = 1) -> float:
        """Make unrecorded iterations for a while, and return the seconds that one takes."""
        start, calls = self._now(), 0
        while calls < max(1, min_calls) or self._now() - start < seconds:
            self._time_batch(calls % self._batches)
            calls += 1
        return (self._now() - start) / calls

    def take(self, count: int) -> None:
        """Sample i is always of batch i modulo their number, so two processes' can be paired."""
        gc.disable()
        try:
            for _ in range(count):
                self._iterations.append(self._time_batch(len(self._iterations) % self._batches))
        finally:
            gc.enable()

    def probe(self) -> None:
        for name, elapsed_us in self._time_probes().items():
            self._probes[name].append(elapsed_us)

    def measurements(self, peak_memory_bytes: int | None) -> Measurements:
        probes_us = {name: round(median(times), 3) for name, times in self._probes.items()}
        found = {}
        for phase in self._iterations[0]:
            samples = [iteration[phase] for iteration in self._iterations]
            found[phase] = Measurement(
                [round(sample.elapsed_us, 3) for sample in samples],
                probes_us,
                peak_memory_bytes,
                _gpu_activity(samples),
                _rank_times(samples),
            )
        return found


def _gpu_activity(samples: list[Sample]) -> GpuActivity | None:
    host_us = [sample.host_us for sample in samples if sample.host_us is not None]
    if not host_us:
        return None
    return GpuActivity(
        host_us,
        [sample.clock_mhz for sample in samples if sample.clock_mhz is not None],
        [number for number, sample in enumerate(samples) if sample.throttle_reasons],
        sorted({reason for sample in samples for reason in sample.throttle_reasons}),
    )


def _rank_times(samples: list[Sample]) -> list[RankTimes] | None:
    stages = [sample.stages_us for sample in samples if sample.stages_us]
    if not stages:
        return None

    def typical_us(stage: str) -> float:
        return round(median(times[stage] for times in stages), 3)

    return [RankTimes(typical_us("lookup"), typical_us("exchange"), typical_us("waiting"))]
