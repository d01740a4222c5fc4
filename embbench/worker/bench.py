"""One backend on one workload, inside a worker: build it, verify some phases, time them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from embbench.errors import UserError
from embbench.worker import users_code
from embbench.worker.clocks import devices, host_time
from embbench.worker.clocks.clock import Call, DeviceTimer, Sample, total
from embbench.worker.loading import interpreted_kernels
from embbench.worker.messages import Measurements, Membership, Task
from embbench.worker.phases import PHASES, Iteration, PhaseGroup
from embbench.worker.profiler import Event, attribute, record_calls
from embbench.worker.rank import Rank
from embbench.worker.sampling import Sampler, no_collection
from embbench.worker.sites import Expanding, SingleProcess, Site
from embbench.worker.verify.verifier import Verifier, check_edges

_CACHES_WARM_S = 0.01  # in which a core reads more memory than its caches hold
_PROFILED_S = 0.06
_MOST_PROFILED_CALLS = 21


class Bench:
    def __init__(self, task: Task, member: Membership | None = None) -> None:
        self._task = task
        self._device = device = devices.enter(task.settings)
        # A rank does not read its GPU's clock rate, because the other ranks would count that query
        # as time spent waiting.
        self._clock = clock = devices.clock_for(
            device, task.settings.cache, watched=not member, cores=task.settings.threads
        )
        self._memory_before = clock.memory_in_use()
        site = Expanding if task.inverse_indices else SingleProcess
        self._site: Site = (
            Rank(task, member, device, clock) if member else site(task, device, clock)
        )
        self._verifiers = list(map(Verifier, self._site.kernels))
        self._has_device_time = device.type == "cuda" and not member
        # Ranks must all keep the same samples, and a GPU's caches do not cool while the host waits.
        self._is_alone = device.type == "cpu" and not member
        self._last_sample_call = 0
        self._core_wait_share: float | None = None

    def verify(self, phases: PhaseGroup, process: int) -> None:
        """Check these phases, and make them the ones to time."""
        self._phases = [PHASES[name] for name in phases]
        self._pool = host_time.PoolWatch(self._task.settings.threads, is_alone=self._is_alone)
        self._lead = self._phases[0]  # the phases of a group make the same passes
        self._label = f"embbench {self._task.case_id('+'.join(phases))}"
        for verifier in self._verifiers:
            verifier.before_timing(self._lead, process)
        if self._has_device_time:
            # Before the warm-up, whose iterations must cost what the samples' will.
            self._device_timer = DeviceTimer(self._clock)
            self._device_timer.find_whether_backend_waits(partial(self._prepared, 0, []))
        waited_ns = host_time.thread_wait_ns if self._is_alone else lambda: 0
        self._sampler = Sampler(self._site, self._time_batch, self._draw_ahead, waited_ns)
        self._clock.reset_peak_memory()

    def _next_sample_call(self) -> int:
        """Both sides of a pair take as many samples, so these numbers give them the same inputs."""
        self._last_sample_call += 1
        return self._last_sample_call

    def _draw_ahead(self, numbers: list[int]) -> None:
        if self._device.type == "cpu":  # on a GPU, the inputs would add to the peak memory
            for verifier in self._verifiers:
                verifier.draw_ahead(dict(enumerate(numbers, self._last_sample_call + 1)))

    @contextmanager
    def _iteration(self, number: int, call: int | None) -> Iterator[Iteration]:
        """With a fresh input for each kernel, which its verifier sees again after the call."""
        with ExitStack() as stack:
            lookups = [stack.enter_context(each.timed(number, call)) for each in self._verifiers]
            yield self._site.iteration(number, lookups, self._lead.trains)

    def _time_batch(self, number: int, is_sample: bool) -> dict[str, Sample]:
        samples = self._time(number, self._next_sample_call() if is_sample else None)
        if not self._has_device_time:
            return samples
        calls = [self._next_sample_call()] if is_sample else []
        if self._device_timer.backend_waits:
            return samples
        lead = samples[self._lead.name]  # on a GPU, a group is one phase
        device_us: float | None
        # Work on a stream that we cannot hold would run during the hold and go uncounted, so the
        # whole call's time stands for the device time.
        if lead.has_unheld_work:
            device_us = lead.elapsed_us
        else:  # a second iteration gives the device's own time
            prepared = partial(self._prepared, number, calls)
            device_us = self._device_timer.time(prepared, lead.host_us or 0)
        if device_us and lead.host_us and lead.core_wait_us:
            # Take off the time that the host waited for a core. The GPU may have worked meanwhile,
            # so the result is never less than the device time.
            elapsed_us = max(lead.elapsed_us - lead.core_wait_us, min(device_us, lead.elapsed_us))
            lead = replace(lead, elapsed_us=elapsed_us, host_us=lead.host_us - lead.core_wait_us)
        return {self._lead.name: replace(lead, device_us=device_us)}

    @contextmanager
    def _prepared(self, number: int, calls: list[int]) -> Iterator[Call]:
        """Uses up a number from `calls`, if one is left."""
        with self._iteration(number, calls.pop() if calls else None) as iteration:
            yield self._lead.prepare(iteration)

    def _time(self, number: int, call: int | None) -> dict[str, Sample]:
        """A sample of each phase, from one iteration."""
        stopwatch = self._site.stopwatch
        with self._iteration(number, call) as iteration:
            if len(self._phases) == 1:
                return {self._lead.name: stopwatch.time(self._lead.prepare(iteration))}
            passes = {name: stopwatch.time(getattr(iteration, name)) for name in self._lead.passes}
        return {phase.name: total([passes[name] for name in phase.timed]) for phase in self._phases}

    def sample(self, steady_errors: dict[str, float] | None = None) -> None:
        with self._clock.labelled(self._label), self._pool.watching():
            self._warm_up_to_sample()
            self._sampler.run(self._task.settings, steady_errors)
        self._core_wait_share = self._pool.share_spent_waiting()

    def _warm_up_to_sample(self) -> None:
        """Every batch is visited, since a kernel may compile itself for each new shape. But the
        checked calls were a warm-up too. If all batches have their shape, then on a CPU one more
        call is enough for the heap to grow, and a few milliseconds for the caches to fill.
        """
        settings, site = self._task.settings, self._site
        seconds, calls = settings.warm_up_s, max(site.batches, settings.warmup_calls)
        if self._is_alone:
            hosts = [inputs.host for inputs in site.kernels[0].inputs]
            if len({(host.matrix.tobytes(), host.index_starts.tobytes()) for host in hosts}) == 1:
                calls = settings.warmup_calls
            if settings.stops_when_steady:
                seconds = _CACHES_WARM_S
        self._sampler.warm_up(seconds, calls, retakes=site.batches if self._is_alone else 0)

    def warm_up(self) -> float:
        """Returns the seconds that one iteration takes."""
        return self._sampler.warm_up(self._task.settings.warm_up_s, self._site.batches)

    def take_turn(self, samples: int, is_last: bool) -> None:
        """Take a few samples, while the other side waits."""
        with self._clock.labelled(self._label), self._pool.watching():
            self._sampler.take(samples)
        if is_last:
            self._sampler.probe()

    def finish(self) -> Measurements:
        """Return the times, but only once the timed calls and the kernel's present state have
        passed their checks.
        """
        peak = self._clock.peak_memory()  # before the copies that the checks make
        users_code.check_imports()  # a kernel may import its library only when it is called
        self._pool.check()
        shortest = min(self._phases, key=lambda phase: len(phase.timed))
        samples_us = self._sampler.kernel_samples_us(shortest.name)
        for verifier in self._verifiers:
            if verifier.deferred:
                with no_collection():  # as in the samples, so that a kernel cannot tell by it
                    verifier.deferred.check_none_is_left(shortest, self._clock, samples_us)
            verifier.after_timing()
            if verifier.process == 0:
                check_edges(verifier.kernel, self._lead)
        peak = peak and max(0, peak - self._memory_before)
        return {
            phase.name: replace(
                self._sampler.measurement(phase.name, peak, self._core_wait_share),
                simulated=bool(interpreted_kernels()),
            )
            for phase in self._phases
        }

    def record(self) -> list[Event]:
        """Call the kernel under the profiler, in place of sampling."""
        count = max(1, min(_MOST_PROFILED_CALLS, round(_PROFILED_S / self.warm_up())))
        regions = self._site.kernels[0].backend.regions()
        events = record_calls(self._clock, self._calls(count), regions, self._device)
        self._verifiers[0].after_timing()
        # Without GPU kernels, the shares would describe only the host's time.
        if self._device.type == "cuda" and not attribute(events).kernels:
            raise UserError(
                "the profiler recorded no GPU kernels; CUPTI may be missing, not permitted, "
                "or in use by another profiler"
            )
        return events

    def _calls(self, count: int) -> Iterator[Call]:
        for call in range(count):
            with self._prepared(call % self._site.batches, []) as prepared:
                yield prepared
