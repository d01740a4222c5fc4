"""Takes samples: a warm-up by time, then whole rotations of the batches, with probes in between."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from embbench.report.records import CONTROL, CPU_PROBE, GpuActivity, RankTimes
from embbench.report.settings import Settings
from embbench.worker.clocks.clock import Sample
from embbench.worker.interruptions import places_to_keep
from embbench.worker.messages import Measurement, Measurements

_BLOCKS = 4
_FEWEST_TO_STOP = 3  # samples
# The machine's speed changes within a process's life, so the controls are timed again after each
# block of samples this long.
_CONTROLLED_BLOCK_US, _MOST_IN_A_BLOCK = 3000, 16
# Samples are taken in bursts this long, whose inputs are all drawn first. A draw between every two
# calls would let the caches cool, and add a quarter to a lookup of half a millisecond.
_BURST_S = 0.05


class Sampler:
    def __init__(
        self,
        time_batch: Callable[[int, bool], dict[str, Sample]],
        time_probes: Callable[[], dict[str, float]],
        batches: int,
        now: Callable[[], float],
        time_control: Callable[[], float],
        draw_ahead: Callable[[list[int]], None] = lambda numbers: None,
        waited_ns: Callable[[], int] = int,
    ) -> None:
        """`time_batch(number, is_sample)` times each phase, in one iteration on that batch.

        `draw_ahead` is told the batches of the samples that come next. `waited_ns` counts the
        waits for a core, where they are a reason to leave a sample out.
        """
        self._time_batch = time_batch
        self._time_probes = time_probes
        self._batches = batches
        self._now = now
        self._time_control = time_control
        self._draw_ahead = draw_ahead
        self._waited_ns = waited_ns
        self._waits_ns: list[int] = []  # for each iteration, since the one before
        self._controls_us: list[float] = []  # for each iteration, the next one taken after it
        self._iterations: list[dict[str, Sample]] = []
        self.iteration_s = 0.0  # known after the warm-up
        self._probes: dict[str, list[float]] = defaultdict(list)

    def run(self, settings: Settings, steady_errors: dict[str, float] | None = None) -> None:
        self.warm_up(settings.warm_up_s, settings.warmup_calls)
        seconds, min_samples = settings.time_s, settings.min_samples
        end = self._now() + seconds
        self.probe()
        while len(self._iterations) < min_samples or self._now() < end:
            block_end = min(end, self._now() + seconds / _BLOCKS)
            self._take_burst(seconds / _BLOCKS)
            while (left_s := block_end - self._now()) > 0:
                self._take_burst(left_s)
            self.probe()
            if steady_errors and not self._is_crowded() and self._is_steady(steady_errors):
                break
        self._control()
        self._leave_out_disturbed(min_samples)

    def _leave_out_disturbed(self, fewest: int) -> None:
        times_us = list(map(_longest_us, self._iterations))
        places = places_to_keep(times_us, self._waits_ns, self._batches, fewest)
        self._iterations = [self._iterations[place] for place in places]
        self._controls_us = [self._controls_us[place] for place in places]

    def _is_crowded(self) -> bool:
        """If so, it takes the whole time to collect enough samples that were not disturbed."""
        return sum(self._waits_ns) / 1000 > sum(map(_longest_us, self._iterations)) / 2

    def _is_steady(self, errors: dict[str, float]) -> bool:
        return len(self._iterations) >= _FEWEST_TO_STOP and all(
            _error_of_median([each[phase].elapsed_us for each in self._iterations]) <= errors[phase]
            and _error_of_median([each[phase].device_us or 1 for each in self._iterations])
            <= errors[phase]
            for phase in self._iterations[0]
        )

    def _take_burst(self, most_s: float) -> None:
        """At least one rotation of the batches."""
        rotation_s = self.iteration_s * self._batches
        rotations = int(min(most_s, _BURST_S) / rotation_s) if rotation_s else 0
        self.take(max(1, rotations) * self._batches, self._control_if_due)

    def _control_if_due(self) -> None:
        since = self._iterations[len(self._controls_us) :]
        if len(since) == _MOST_IN_A_BLOCK or sum(map(_longest_us, since)) >= _CONTROLLED_BLOCK_US:
            self._control()

    def _control(self) -> None:
        if since := len(self._iterations) - len(self._controls_us):
            self._controls_us += [self._time_control()] * since

    def warm_up(self, seconds: float, min_calls: int = 1) -> float:
        """Make unrecorded iterations for a while, and return the seconds that one takes.

        Every batch is visited, since a kernel may compile itself for each new shape.
        """
        ends = [self._now()]
        while len(ends) <= max(self._batches, min_calls) or ends[-1] - ends[0] < seconds:
            self._time_batch((len(ends) - 1) % self._batches, False)
            ends.append(self._now())
        self.iteration_s = median(end - start for start, end in pairwise(ends))
        return self.iteration_s

    def take(self, count: int, after_each: Callable[[], None] = lambda: None) -> None:
        """Sample i is always of batch i modulo their number, so two processes' can be paired."""
        taken = len(self._iterations)
        numbers = [place % self._batches for place in range(taken, taken + count)]
        waited_before = self._waited_ns()
        self._draw_ahead(numbers)
        with no_collection():
            for number in numbers:
                self._iterations.append(self._time_batch(number, True))
                waited = self._waited_ns()
                self._waits_ns.append(waited - waited_before)
                waited_before = waited
                after_each()

    def probe(self) -> None:
        probes_us = self._time_probes() or {CPU_PROBE: self._time_control()}
        for name, elapsed_us in probes_us.items():
            self._probes[name].append(elapsed_us)

    def measurements(
        self, peak_memory_bytes: int | None, core_wait_share: float | None = None
    ) -> Measurements:
        probes_us = {name: round(median(times), 3) for name, times in self._probes.items()}
        by_phase = {}
        for phase in self._iterations[0]:
            samples = [iteration[phase] for iteration in self._iterations]
            by_phase[phase] = Measurement(
                [round(sample.elapsed_us, 3) for sample in samples],
                probes_us | self._control_of(samples),
                peak_memory_bytes,
                _gpu_activity(samples),
                _rank_times(samples),
                _device_samples(samples),
                core_wait_share,
            )
        return by_phase

    def kernel_samples_us(self, phase: str) -> dict[int, list[float]]:
        """For each batch, the kernel's own part of the samples."""
        by_batch = defaultdict(list)
        for place, iteration in enumerate(self._iterations):
            sample = iteration[phase]
            own_us = sample.stages_us["lookup"] if sample.stages_us else sample.elapsed_us
            by_batch[place % self._batches].append(own_us)
        return by_batch

    def _control_of(self, samples: list[Sample]) -> dict[str, float]:
        """The controls' time for the whole process. Each sample is divided by its own block's
        control, and this is the divisor that takes the median sample to the median of those ratios.
        """
        if not self._controls_us:
            return {}
        times_us = [sample.elapsed_us for sample in samples]
        ratios = [time / control for time, control in zip(times_us, self._controls_us, strict=True)]
        return {CONTROL: round(median(times_us) / median(ratios), 3)}


@contextmanager
def no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _longest_us(iteration: dict[str, Sample]) -> float:
    return max(sample.elapsed_us for sample in iteration.values())


def _error_of_median(times: list[float]) -> float:
    """Its relative standard error. A median's rank among n samples is uncertain by sqrt(n) / 2."""
    ordered = sorted(times)
    outside = int((len(times) - math.sqrt(len(times))) / 2)
    return math.log(ordered[-1 - outside] / ordered[outside]) / 2


def _device_samples(samples: list[Sample]) -> list[float]:
    """The device time of every sample, or none at all if some sample lacks it."""
    times_us = [round(sample.device_us, 3) for sample in samples if sample.device_us]
    return times_us if len(times_us) == len(samples) else []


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
