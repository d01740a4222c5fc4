"""One backend on one workload, inside a worker: build it, verify a phase, time it."""

from functools import partial

import torch

from embbench.backends.protocol import Batch, to_device
from embbench.backends.reference import Reference, Step
from embbench.backends.tables import Tables
from embbench.sources.replay import load_batches
from embbench.worker.clocks import devices
from embbench.worker.clocks.clock import Call
from embbench.worker.messages import Job, Measurement, Profiled
from embbench.worker.profile.attribution import attribute
from embbench.worker.profile.recording import record_calls
from embbench.worker.sampling import WARM_UP_SHARE, Sampler
from embbench.worker.survey import load_backend
from embbench.worker.verify import (
    Gradients,
    WrongResultError,
    batches_to_check,
    check_output,
    check_rows,
)
from embbench.workload.batches import inputs_sha256
from embbench.workload.layout import OutputLayout, laid_out

_PROFILED_S, _MOST_PROFILED_CALLS = 0.06, 21
_DECOY_INDICES = 4096


class Bench:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._workload = workload = job.workload
        backend = load_backend(job.target)
        self._device = device = devices.enter(job.settings)
        self._clock = devices.clock_for(device, job.settings.cache)
        self._memory_before = self._clock.memory_in_use()
        self._host_batches = [laid_out(workload, batch) for batch in load_batches(workload)]
        self._layouts = [OutputLayout(workload, batch) for batch in self._host_batches]
        self._batches = [to_device(workload, batch, device) for batch in self._host_batches]
        tables = Tables(workload, device)
        self._reference = Reference(workload, tables, device)
        self._backend = backend(workload, tables, device)

    def verify(self, phase: str, process: int) -> None:
        """Check a phase, and make it the one to time."""
        chosen = batches_to_check(len(self._batches), phase, process)
        # On a CPU the kernel and the reference read the same memory.
        fingerprint = partial(inputs_sha256, self._workload, self._host_batches)
        before = fingerprint()
        if phase == "forward":
            for batch in chosen:
                self._verify_forward(batch, after_a_decoy=process == batch == 0)
        else:
            self._verify_training(chosen)
        if fingerprint() != before:
            raise WrongResultError("the backend changed its inputs")
        self._case_id = self._job.case_id(phase)
        self._prepare = self._prepare_forward if phase == "forward" else self._prepare_backward
        self._sampler = Sampler(self._clock, self._prepare, len(self._batches))
        self._clock.reset_peak_memory()

    def _verify_forward(self, batch: int, *, after_a_decoy: bool) -> None:
        decoy = self._decoy_output(self._batches[batch]) if after_a_decoy else None
        output = self._backend.forward(self._batches[batch])
        try:
            self._check_output(batch, output)
        except WrongResultError as error:
            if output is decoy and isinstance(output, torch.Tensor):
                raise WrongResultError(
                    f"{error}; is an earlier call's output being reused?"
                ) from None
            raise

    def _decoy_output(self, batch: Batch) -> object:
        """A call with other indices in the same memory, so that a backend which caches by batch goes wrong next."""
        first = batch.indices[:_DECOY_INDICES]
        real = first.clone()
        first.zero_()
        output = self._backend.forward(batch)
        first.copy_(real)
        return output

    def _check_output(self, batch: int, output: torch.Tensor) -> None:
        check_output(self._workload, self._reference, self._host_batches[batch], output)

    def _verify_training(self, batches: list[int]) -> None:
        self._gradients = Gradients(self._workload, self._layouts, self._device, len(batches))
        self._backend.start_training()
        steps = []
        for number, batch in enumerate(batches):
            gradient = self._gradients.window(self._layouts[batch], number)
            output = self._backend.forward(self._batches[batch])
            if number == 0 and "forward" not in self._job.phases:
                self._check_output(batch, output)
            self._backend.backward(self._batches[batch], output, gradient.clone())
            steps.append(Step(self._host_batches[batch], self._layouts[batch], gradient))
        check_rows(self._workload, self._reference, steps, self._backend)

    def _prepare_forward(self, batch: int) -> Call:
        return partial(self._backend.forward, self._batches[batch])

    def _prepare_backward(self, batch: int) -> Call:
        output = self._backend.forward(self._batches[batch])
        if batch == 0:
            self._gradients.reverse()
        gradient = self._gradients.window(self._layouts[batch])
        return partial(self._backend.backward, self._batches[batch], output, gradient)

    def measure(self) -> Measurement:
        settings = self._job.settings
        with self._clock.labelled(f"embbench {self._case_id}"):
            self._sampler.run(settings.time_s, settings.min_samples, settings.warmup_calls)
        return self.measurement()

    def warm_up(self) -> float:
        return self._sampler.warm_up(self._job.settings.time_s * WARM_UP_SHARE)

    def take_turn(self, samples: int, probe: bool) -> None:
        with self._clock.labelled(f"embbench {self._case_id}"):
            self._sampler.take(samples)
        if probe:
            self._sampler.probe()

    def profile(self, keep_events: bool) -> Profiled:
        calls = max(1, min(_MOST_PROFILED_CALLS, round(_PROFILED_S / self.warm_up())))
        prepared = (self._prepare(call % len(self._batches)) for call in range(calls))
        events = record_calls(self._clock, prepared, self._backend.regions(), self._device)
        return Profiled(attribute(events), events if keep_events else [])

    def measurement(self) -> Measurement:
        peak = self._clock.peak_memory()
        return self._sampler.measurement(
            None if peak is None else max(0, peak - self._memory_before)
        )
