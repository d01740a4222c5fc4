"""Takes samples: a warm-up by time, then whole rotations of the batches, with probes in between."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from embbench.report.records import GpuActivity
from embbench.worker.clocks.clock import Call, Sample, Stopwatch
from embbench.worker.messages import Measurement

_BLOCKS = 4
WARM_UP_SHARE = 0.25


class Sampler:
    def __init__(
        self,
        clock: Stopwatch,
        prepare: Callable[[int], Call],
        batches: int,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """`prepare(batch)` does a call's untimed groundwork, and returns the call to time."""
        self._clock = clock
        self._prepare = prepare
        self._batches = batches
        self._now = now
        self._samples: list[Sample] = []
        self._probes: dict[str, list[float]] = defaultdict(list)

    def run(self, seconds: float, min_samples: int = 1, warmup_calls: int = 1) -> None:
        self.warm_up(seconds * WARM_UP_SHARE, warmup_calls)
        end = self._now() + seconds
        self.probe()
        while len(self._samples) < min_samples or self._now() < end:
            block_end = min(end, self._now() + seconds / _BLOCKS)
            self.take(self._batches)
            while self._now() < block_end:
                self.take(self._batches)
            self.probe()

    def warm_up(self, seconds: float, min_calls: int = 1) -> float:
        """Make unrecorded calls for a while, and return the seconds that one takes, groundwork included."""
        start, calls = self._now(), 0
        while calls < max(1, min_calls) or self._now() - start < seconds:
            self._clock.time(self._prepare(calls % self._batches))
            calls += 1
        return (self._now() - start) / calls

    def take(self, count: int) -> None:
        """Sample i is always of batch i modulo their number, so two processes' samples can be paired."""
        gc.disable()
        try:
            for _ in range(count):
                self._samples.append(
                    self._clock.time(self._prepare(len(self._samples) % self._batches))
                )
        finally:
            gc.enable()

    def probe(self) -> None:
        for name, elapsed_us in self._clock.probes().items():
            self._probes[name].append(elapsed_us)

    def measurement(self, peak_memory_bytes: int | None) -> Measurement:
        return Measurement(
            [round(sample.elapsed_us, 3) for sample in self._samples],
            {name: round(statistics.median(times), 3) for name, times in self._probes.items()},
            peak_memory_bytes,
            _gpu_activity(self._samples),
        )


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
