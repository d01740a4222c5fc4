"""Takes a process's samples, each of which is one timed call on one batch.

    warm up
    probe
    until --time is used up or the median is steady:
        for an eighth of --time, take bursts of samples, with a control after every few
        probe
    leave out the samples that another process disturbed

A rotation is one sample of each batch. A burst is a few whole rotations, whose inputs are all drawn
first: a draw between every two calls would let the caches cool, and add a quarter to a lookup of
half a millisecond.

Controls and probes time fixed work, to show how fast the machine is. Its speed changes within a
process's life, so each sample is given the control that follows it. Probes are the device's own,
such as a copy on a GPU, and only their median is kept.

In `ab` the runner sets the pace instead. It calls `take` in turns, and then `probe`, in place of
`run`.
"""

import gc
import math
import resource
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from embbench.report.records import CONTROL, CPU_PROBE, GpuActivity, RankTimes
from embbench.report.settings import Settings
from embbench.worker.clocks.clock import Sample
from embbench.worker.clocks.cpu import Controls
from embbench.worker.messages import Measurement
from embbench.worker.sites import Site

_PARTS = 8
_BURST_S = 0.05
_FEWEST_TO_STOP = 3  # samples
_CONTROL_AFTER_US, _CONTROL_AFTER_SAMPLES = 3000, 16  # whichever comes first
_SHORTEST_WAIT_NS = 200_000  # the system's own chores take less, and do no harm
_HARMLESS_FAULTS = 4096  # they cost a few milliseconds
_FEWEST_KEPT, _LEAST_SHARE_KEPT = 9, 0.1
# A long call is interrupted more often than a short one. If the others are this much quicker, the
# kernel's own calls differ, and keeping the quick ones would flatter it.
_MOST_GAIN = 3


@dataclass(slots=True)
class _Iteration:
    """One batch's way through the kernel, which gives a sample of each phase that is timed."""

    batch: int
    samples: dict[str, Sample]  # by phase
    waited_ns: int  # for a core, since the iteration before
    control_us: float = 0.0

    @property
    def longest_us(self) -> float:
        return max(sample.elapsed_us for sample in self.samples.values())


class Sampler:
    def __init__(
        self,
        site: Site,
        time_batch: Callable[[int, bool], dict[str, Sample]],
        draw_ahead: Callable[[list[int]], None],
        waited_ns: Callable[[], int],
    ) -> None:
        """`time_batch(number, is_sample)` times each phase, in one iteration on that batch.
        `draw_ahead` is told the batches of the samples that come next. `waited_ns` counts the
        waits for a core that are a reason to leave a sample out.
        """
        self._site = site
        self._time_batch = time_batch
        self._draw_ahead = draw_ahead
        self._waited_ns = waited_ns
        self._controls = Controls()
        self._rotation_s = 0.0  # until one has been timed
        self._retakes = 0
        self._iterations: list[_Iteration] = []
        self._since_control: list[_Iteration] = []
        self._probes_us: dict[str, list[float]] = defaultdict(list)

    def run(self, settings: Settings, steady_errors: dict[str, float] | None) -> None:
        """It may stop once each phase's median has no more than its relative error."""
        now = self._site.now
        end = now() + settings.time_s
        self.probe()
        while len(self._iterations) < settings.min_samples or self._has_room_before(end):
            part_end = min(end, now() + settings.time_s / _PARTS)
            self._take_burst(part_end)
            while self._has_room_before(part_end):
                self._take_burst(part_end)
            self.probe()
            if steady_errors and self._is_steady(steady_errors):
                break
        self._control()
        self._leave_out_disturbed(settings.min_samples)

    def warm_up(self, seconds: float, calls: int, retakes: int = 0) -> float:
        """Make at least so many unrecorded iterations for at least so long, and return the seconds
        that one takes, or else zero.

        A heap may go on growing for a few calls. Up to `retakes` samples that it slows are retaken.
        """
        batches, ends = self._site.batches, [self._site.now()]
        while len(ends) <= calls or ends[-1] - ends[0] < seconds:
            self._time_batch((len(ends) - 1) % batches, False)
            ends.append(self._site.now())
        iteration_s = median([end - start for start, end in pairwise(ends)] or [0.0])
        self._rotation_s, self._retakes = iteration_s * batches, retakes
        return iteration_s

    def probe(self) -> None:
        probes_us = self._site.stopwatch.probes() or {CPU_PROBE: self._controls.time_us()}
        for name, elapsed_us in probes_us.items():
            self._probes_us[name].append(elapsed_us)

    def _has_room_before(self, end: float) -> bool:
        """Whether one more rotation would finish nearer to that time than stopping now does."""
        return self._site.now() + self._rotation_s / 2 < end

    def _take_burst(self, end: float) -> None:
        start = self._site.now()
        fitting = min(end - start, _BURST_S) / self._rotation_s if self._rotation_s else 0
        rotations = max(1, int(fitting))
        self.take(rotations * self._site.batches, with_controls=True)
        self._rotation_s = (self._site.now() - start) / rotations

    def take(self, count: int, *, with_controls: bool = False) -> None:
        """Sample i is always of batch i modulo their number, so two processes' can be paired."""
        taken = len(self._iterations)
        batches = [place % self._site.batches for place in range(taken, taken + count)]
        waited_before = self._waited_ns()
        self._draw_ahead(batches)
        with no_collection():
            for batch in batches:
                samples, waited = self._sample(batch), self._waited_ns()
                self._iterations.append(_Iteration(batch, samples, waited - waited_before))
                waited_before = waited
                if with_controls:
                    self._control_if_due()

    def _sample(self, batch: int) -> dict[str, Sample]:
        if not self._retakes:
            return self._time_batch(batch, True)
        faults = _page_faults()
        samples = self._time_batch(batch, True)
        while self._retakes and _page_faults() - faults > _HARMLESS_FAULTS:
            self._retakes -= 1
            faults = _page_faults()
            samples = self._time_batch(batch, False)
        return samples

    def _control_if_due(self) -> None:
        self._since_control.append(self._iterations[-1])
        since_us = sum(iteration.longest_us for iteration in self._since_control)
        if len(self._since_control) == _CONTROL_AFTER_SAMPLES or since_us >= _CONTROL_AFTER_US:
            self._control()

    def _control(self) -> None:
        if self._since_control:
            control_us = self._controls.time_us()
            while self._since_control:
                self._since_control.pop().control_us = control_us

    def _is_steady(self, errors: dict[str, float]) -> bool:
        # On a crowded machine it takes the whole time to collect enough undisturbed samples.
        waited_us = sum(iteration.waited_ns for iteration in self._iterations) / 1000
        is_crowded = waited_us > sum(iteration.longest_us for iteration in self._iterations) / 2
        if is_crowded or len(self._iterations) < _FEWEST_TO_STOP:
            return False
        for phase in self._iterations[0].samples:
            times = ((sample.elapsed_us, sample.device_us or 1) for sample in self._samples(phase))
            if max(map(_error_of_median, zip(*times, strict=True))) > errors[phase]:
                return False
        return True

    def _leave_out_disturbed(self, fewest: int) -> None:
        """A wait for a core is taken off a sample's time, but the caches cool meanwhile. That can
        nearly double the rest of a short call, and the call after it. So only whole rotations of
        the other samples are kept, if there are enough.
        """
        everything = self._iterations
        by_batch: list[list[_Iteration]] = [[] for _ in range(self._site.batches)]
        for before, iteration in pairwise([everything[0], *everything]):
            if max(before.waited_ns, iteration.waited_ns) < _SHORTEST_WAIT_NS:
                by_batch[iteration.batch].append(iteration)
        kept = [iteration for rotation in zip(*by_batch, strict=False) for iteration in rotation]
        are_enough = len(kept) >= max(fewest, _FEWEST_KEPT, _LEAST_SHARE_KEPT * len(everything))
        if are_enough and _median_us(everything) <= _MOST_GAIN * _median_us(kept):
            self._iterations = kept

    def _samples(self, phase: str) -> list[Sample]:
        return [iteration.samples[phase] for iteration in self._iterations]

    def kernel_samples_us(self, phase: str) -> list[float]:
        """The kernel's part of the first batch's samples."""
        samples = self._samples(phase)[:: self._site.batches]
        return [each.stages_us["lookup"] if each.stages_us else each.elapsed_us for each in samples]

    def measurement(
        self, phase: str, peak_memory_bytes: int | None, core_wait_share: float | None
    ) -> Measurement:
        samples = self._samples(phase)
        times_us = [sample.elapsed_us for sample in samples]
        probes_us = {name: median(times) for name, times in self._probes_us.items()}
        if self._iterations[0].control_us:
            # Each sample is divided by its control. The process's control is the divisor that
            # takes the median sample to the median of those ratios.
            ratios = (each.samples[phase].elapsed_us / each.control_us for each in self._iterations)
            probes_us[CONTROL] = median(times_us) / median(ratios)
        device_us = [round(sample.device_us, 3) for sample in samples if sample.device_us]
        return Measurement(
            [round(time_us, 3) for time_us in times_us],
            {name: round(time_us, 3) for name, time_us in probes_us.items()},
            peak_memory_bytes,
            _gpu_activity(samples),
            _rank_times(samples),
            device_us if len(device_us) == len(samples) else [],
            core_wait_share,
        )


@contextmanager
def no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _median_us(iterations: list[_Iteration]) -> float:
    return median(iteration.longest_us for iteration in iterations)


def _error_of_median(times: tuple[float, ...]) -> float:
    """Its relative standard error. A median's rank among n samples is uncertain by sqrt(n) / 2."""
    ordered = sorted(times)
    outside = int((len(times) - math.sqrt(len(times))) / 2)
    return math.log(ordered[-1 - outside] / ordered[outside]) / 2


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
    stages_us = [sample.stages_us for sample in samples if sample.stages_us]
    if not stages_us:
        return None
    medians_us = (
        round(median(times[stage] for times in stages_us), 3)
        for stage in ("lookup", "exchange", "waiting")
    )
    return [RankTimes(*medians_us)]
