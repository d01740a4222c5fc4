"""One backend on one workload, inside a worker: build it, verify some phases, time them."""

from embbench.worker.clocks import devices
from embbench.worker.clocks.clock import Call, Sample, total
from embbench.worker.distributed.rank import Rank
from embbench.worker.messages import Job, Measurements, Membership, Profiled
from embbench.worker.phases import PHASES, Iteration, PhaseGroup, call_of
from embbench.worker.profile.attribution import attribute
from embbench.worker.profile.recording import record_calls
from embbench.worker.sampling import WARM_UP_SHARE, Sampler
from embbench.worker.sites import SingleProcess, Site
from embbench.worker.verify import Verifier

_PROFILED_S = 0.06
_MOST_PROFILED_CALLS = 21


class Bench:
    def __init__(self, job: Job, member: Membership | None = None) -> None:
        self._job = job
        self._device = device = devices.enter(job.settings)
        # A rank is not watched, since its NVML query would count as the others' waiting.
        self._clock = clock = devices.clock_for(device, job.settings.cache, watched=not member)
        self._memory_before = clock.memory_in_use()
        self._site: Site = (
            Rank(job, member, device, clock) if member else SingleProcess(job, device, clock)
        )
        self._verifier = Verifier(self._site.kernel) if self._site.kernel else None
        self._is_exchange_checked = False

    def verify(self, phases: PhaseGroup, process: int) -> None:
        self._phases = [PHASES[name] for name in phases]
        self._label = f"embbench {self._job.case_id('+'.join(phases))}"
        if not self._is_exchange_checked:  # first, while the tables are as they began
            self._site.check_exchange(process)
            self._is_exchange_checked = True
        if self._verifier:
            self._phases[0].verify(self._verifier, process)  # a group's passes are the same
        site = self._site
        self._sampler = Sampler(self._time, site.stopwatch.probes, site.batches, site.now)
        self._clock.reset_peak_memory()

    def _iteration(self, number: int) -> Iteration:
        trains = self._phases[0].trains
        lookup = self._verifier.lookup(number, trains) if self._verifier else None
        return self._site.iteration(number, lookup, trains)

    def _time(self, number: int) -> dict[str, Sample]:
        """A sample of each phase, from one iteration on that batch."""
        iteration, stopwatch = self._iteration(number), self._site.stopwatch
        first = self._phases[0]
        if len(self._phases) == 1:
            return {first.name: stopwatch.time(first.prepare(iteration))}
        passes = {name: stopwatch.time(call_of(iteration, name)) for name in first.passes}
        return {phase.name: total([passes[name] for name in phase.timed]) for phase in self._phases}

    def sample(self) -> None:
        settings = self._job.settings
        with self._clock.labelled(self._label):
            self._sampler.run(settings.time_s, settings.min_samples, settings.warmup_calls)

    def warm_up(self) -> float:
        return self._sampler.warm_up(self._job.settings.time_s * WARM_UP_SHARE)

    def take_turn(self, samples: int, probe: bool) -> None:
        with self._clock.labelled(self._label):
            self._sampler.take(samples)
        if probe:
            self._sampler.probe()

    def finish(self) -> Measurements:
        peak = self._clock.peak_memory()
        if peak is not None:
            peak = max(0, peak - self._memory_before)
        return self._sampler.measurements(peak)

    def profile(self, keep_events: bool) -> Profiled:
        count = max(1, min(_MOST_PROFILED_CALLS, round(_PROFILED_S / self.warm_up())))
        regions = self._site.kernel.backend.regions() if self._site.kernel else []
        calls = (self._prepared(call % self._site.batches) for call in range(count))
        events = record_calls(self._clock, calls, regions, self._device)
        return Profiled(attribute(events), events if keep_events else [])

    def _prepared(self, number: int) -> Call:
        return self._phases[0].prepare(self._iteration(number))
