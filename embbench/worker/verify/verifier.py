"""Decides which calls are checked before, during and after the timing.

Before the timing, whole calls are checked. Training begins with a step on a crafted batch, and in
a case's first process goes on with steps on real batches, of which every row is checked.

Each timed call gets a fresh input (fresh.py), and one bag of its output is kept. Later those bags
are checked. In training, a sample of rows then catches up with the steps.

After the timing, the kernel is called with other indices written into the memory of a batch that
it has seen. A kernel that was fast because it reused earlier work fails there.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count

import torch

from embbench.backends.protocol import Backend, decline
from embbench.notes import CheckNote, Note
from embbench.worker.fresh import shufflers_of
from embbench.worker.kernel import Inputs, LoadedBackend, Lookup
from embbench.worker.phases import Phase
from embbench.worker.verify import checks, spots
from embbench.worker.verify.deferred import DeferredWork
from embbench.worker.verify.inputs import (
    Step,
    cancelling,
    checksum,
    crafted,
    draw_pattern,
    in_new_memory,
    probing,
)
from embbench.worker.verify.reference import Shares
from embbench.worker.verify.tolerance import LARGEST_GRADIENT, Stage, WrongResultError, during
from embbench.workload.batches import Listed
from embbench.workload.edges import Edge, edges_of

_CALLS_OF_A_PROCESS = 1_000_003
_MOST_DRAWN_AHEAD = 2**20  # indices and offsets
# Rounding adds up from step to step, so the rows are read and taken over this often. No more
# often, because reading them would let a kernel finish deferred work off the clock.
_CALLS_BETWEEN_CHECKS = 512


@dataclass(frozen=True, slots=True)
class _TimedCall:
    spot: spots.Spot | None
    # In training: the batch, the visit to it, and its salts, with -1 for a row that is not sampled.
    number: int = 0
    visit: int = 0
    salts: tuple[int, ...] = ()


class Verifier:
    """Hands out the lookups to time, and sees each of them again once it has been timed."""

    def __init__(self, kernel: LoadedBackend) -> None:
        self.kernel, self._batches = kernel, kernel.inputs
        self._checksums = [(inputs, checksum(inputs.batch)) for inputs in self._batches]
        self._training: _Training | None = None
        self.deferred: DeferredWork | None = None
        self._spare_calls = count(-1, -1)
        self._drawn: dict[int | None, tuple[Lookup, _TimedCall]] = {}  # ahead of time, by call
        self._unchecked: list[_TimedCall] = []

    def before_timing(self, phase: Phase, process: int) -> None:
        # One reference follows the optimizer's state through the training phases, which come last.
        if not self._training:
            self.check_first_calls(phase, process)
        if self.deferred:
            self.deferred.charge()

    def check_first_calls(self, phase: Phase, process: int) -> None:
        kernel, self.process = self.kernel, process
        # The spots' values. Made beforehand, so that no small tensor is kept from a timed call.
        width = max(kernel.workload.dim)
        self._outputs = torch.empty(_CALLS_BETWEEN_CHECKS, width, device=kernel.device)
        chosen = checks.batches_to_check(self._batches, process)
        if phase.trains:
            if kernel.workload.placement != "uvm-cached":  # whose reads flush the cache
                self.deferred = DeferredWork(kernel, partial(self.timed, 0))
            self._training = _Training(kernel, process)
            self._training.check_first_steps(chosen)
            return
        self._shufflers, self._random = shufflers_of(kernel, trains=False), random.Random(process)
        self._features = spots.some_of(kernel.workload.features, self._random)
        for inputs in chosen:  # of which the first process checks every bag
            checks.checked_forward(kernel, inputs, process or None)

    def draw_ahead(self, numbers_by_call: dict[int, int]) -> None:
        """Makes the inputs of the next samples, as far as they fit in a few megabytes. Training
        gains nothing by it, since its gradients are made between the calls anyway.
        """
        room = 0 if self._training else _MOST_DRAWN_AHEAD
        for call, number in numbers_by_call.items():
            batch = self._batches[number].batch
            room -= len(batch.indices) + len(batch.offsets)
            if room < 0:
                return
            self._drawn[call] = self._draw(number, call)

    def _call_number(self, call: int | None) -> int:
        """Calls that are no samples count down from 0, since their number differs by side."""
        if call is None:
            call = next(self._spare_calls)
        return self.process * _CALLS_OF_A_PROCESS + call

    def _fresh(self, number: int, call: int | None) -> Inputs:
        return self._shufflers[number].draw(self._call_number(call))[0]

    def _draw(self, number: int, call: int | None) -> tuple[Lookup, _TimedCall]:
        if self._training:
            lookup, timed = self._training.draw(number, self._call_number(call))
            lookup.reads = self.deferred.charged if self.deferred else ()
            return lookup, timed
        original, fresh = self._batches[number], self._fresh(number, call)
        # Long bags are watched less often, which bounds the cost, but the first one always is.
        longest = spots.LONGEST_SPOT / (1 - self._random.random()) if self._unchecked else math.inf
        spot = spots.draw_spot(original, fresh, self._features, self._random, longest)
        return Lookup(self.kernel.backend, fresh.batch), _TimedCall(spot)

    @contextmanager
    def timed(self, number: int, call: int | None = None) -> Iterator[Lookup]:
        """A fresh input, made from batch `number`. Samples bring their `call` numbers."""
        lookup, timed = self._drawn.pop(call) if call in self._drawn else self._draw(number, call)
        yield lookup
        # A torch mode that the kernel has left on could otherwise fill the output in only now.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            checks.check_form(self._batches[number], lookup.output)
            if spot := timed.spot:
                values = torch.Tensor.detach(lookup.output).reshape(-1)[spot.start :]
                self._outputs[len(self._unchecked), : spot.dim] = values[: spot.dim]
        self._unchecked.append(timed)
        if len(self._unchecked) == _CALLS_BETWEEN_CHECKS:
            self._check_timed_calls()

    def _check_timed_calls(self) -> None:
        if self._training:
            self._training.catch_up(self._unchecked, self._outputs)
        else:
            with during(Stage.TIMED_CALL):
                watched = [timed.spot for timed in self._unchecked]
                spots.check_untrained_spots(self.kernel, watched, self._outputs)
        self._unchecked.clear()

    def after_timing(self) -> None:
        for inputs, before in self._checksums:
            checks.check_unchanged(inputs, before)
        self._check_timed_calls()
        if self._training:
            self._training.check_last_step()
        else:
            self._check_last_calls(self.process % len(self._batches))

    def _check_last_calls(self, number: int) -> None:
        check_call = partial(checks.checked_forward, self.kernel, process=self.process)
        with during(Stage.AFTER_TIMING):  # on an input that the kernel cannot tell from a timed one
            check_call(self._fresh(number, None))
        inputs = self._batches[number]
        with crafted(inputs):
            try:
                with during(Stage.SAME_MEMORY):
                    check_call(inputs)
            except WrongResultError:
                # If these ids fail in new memory too, then they are the cause, and no cache is.
                with during(Stage.CRAFTED):
                    check_call(in_new_memory(inputs))
                raise


class _Training:
    """The kernel's steps, all of which the sampled rows take too."""

    def __init__(self, kernel: LoadedBackend, process: int) -> None:
        self._kernel, self._batches, self._process = kernel, kernel.inputs, process
        self._first = kernel.inputs[0]
        self._shufflers = shufflers_of(kernel, trains=True)
        self._pattern = draw_pattern(kernel.workload, kernel.device)
        self._timed_pattern = cancelling(self._pattern, kernel.workload.max_gradient)
        self._visits: Counter[int] = Counter()
        self._sample = spots.SampledRows(kernel, self._shufflers, process)
        self._reference = self._sample.reference
        self._timed_shares = lru_cache(maxsize=256)(self._scan)
        # The steps on crafted batches. The rows that only these steps touch are all checked at the
        # end. It stays empty if there are too many lookups for that.
        self._crafted_steps: list[Step] = []

    def check_first_steps(self, chosen: list[Inputs]) -> None:
        self._kernel.backend.start_training()
        if self._process and len(self._first.batch.indices) > checks.MANY_LOOKUPS:
            return
        workload = self._kernel.workload
        gradient = "a gradient" if workload.optimizer == "sgd" else "a tiny gradient"
        # The probes must come while the optimizer's state is zero.
        with crafted(self._first) as probes:
            step = Step(self._first, probing(self._pattern, workload), probes=probes)
            checks.checked_step(self._kernel, step, self._process)
            step = self._sample.with_kernels_epsilon(step)
            self._reference.step(step)
            with during(Stage.PROBES, gradient=gradient):
                if self._process == 0:
                    checks.check_rows(self._kernel, [step])
                self._sample.check_rows()
            if self._process:
                return
            steps = [replace(step, inputs=in_new_memory(self._first))]
        if sum(len(each.batch.indices) for each in self._batches) <= checks.MANY_LOOKUPS:
            self._crafted_steps = list(steps)
        steps += [self._take(inputs, self._pattern) for inputs in chosen]
        with during(Stage.STEPS, steps=len(steps)):
            checks.check_rows(self._kernel, steps)
            self._sample.check_rows()

    def _take(self, inputs: Inputs, pattern: torch.Tensor) -> Step:
        step = Step(inputs, pattern, visit=self._reference.steps)
        checks.checked_step(self._kernel, step, self._process)
        self._reference.step(step)
        return step

    def draw(self, number: int, call: int) -> tuple[Lookup, _TimedCall]:
        inputs, shuffler = self._batches[number], self._shufflers[number]
        fresh, origins = shuffler.draw(call)
        self._visits[number] = visit = self._visits[number] + 1
        gradient = Step(inputs, self._timed_pattern, visit).gradient(origins)
        if spot := self._sample.spots.get(number):  # which has moved with its bag
            starts, _ = inputs.in_output((origins == spot.bag).nonzero()[0])
            spot = replace(spot, start=int(starts))
        # Salts outside the sample are all alike to it, so one scan of the batch serves them all.
        salts = [salt[1] if salt in self._sample.slots else -1 for salt in shuffler.salts(call)]
        if salts:  # their rows are no longer touched by the crafted steps alone
            self._crafted_steps.clear()
        lookup = Lookup(self._kernel.backend, fresh.batch, gradient)
        return lookup, _TimedCall(spot, number, visit, tuple(salts))

    def _timed_step(self, number: int, salts: tuple[int, ...], visit: int = 0) -> Step:
        return Step(self._shufflers[number].salted(salts), self._timed_pattern, visit)

    def _scan(self, number: int, salts: tuple[int, ...]) -> Shares | None:
        return self._reference.kept_shares(self._timed_step(number, salts))

    def catch_up(self, calls: list[_TimedCall], outputs: torch.Tensor) -> None:
        for call, output in zip(calls, outputs, strict=False):
            if call.spot:
                with during(Stage.TIMED_STEP):
                    self._sample.check_spot(call.number, output)
            step = self._timed_step(call.number, call.salts, call.visit)
            self._reference.step(step, self._timed_shares(call.number, call.salts))
        with during(Stage.STEPS, steps=self._reference.steps):
            self._sample.check_rows()

    def check_last_step(self) -> None:
        scale = 2.0  # beyond 1, where clipping would show
        # Adagrad's steps shrink as its state grows, until a 16-bit row would not show one.
        if "adagrad" in self._kernel.workload.optimizer:
            most = LARGEST_GRADIENT / float(self._pattern.abs().max())
            scale **= math.floor(math.log2(min(math.sqrt(self._reference.steps), most)))
        with crafted(self._first), during(Stage.STEP_IN_SAME_MEMORY):
            step = self._take(self._first, self._pattern * scale)
            self._sample.check_rows()
            if not self._crafted_steps:
                return
            self._crafted_steps.append(replace(step, inputs=in_new_memory(self._first)))
        with during(Stage.STEP_AFTER_TIMING):
            checks.check_rows(self._kernel, self._crafted_steps, spares_real_ids=True)


def check_edges(kernel: LoadedBackend, phase: Phase) -> None:
    """Each edge batch gets a new instance, since a backend may size itself by its workload."""
    backend, device = type(kernel.backend), kernel.device
    for edge in edges_of(kernel.workload):
        if _why_declined(backend, edge, device, phase):
            continue
        sizes = ";".join(",".join(map(str, row)) for row in edge.workload.batch_sizes or ())
        where = f"on an edge batch with {edge.corners} (batch sizes {sizes})"
        try:
            with during(Stage.EDGE, edge=where):
                small = LoadedBackend(backend, edge.workload, [edge.batch()], device)
                Verifier(small).check_first_calls(phase, process=0)
        except Exception as error:
            error.add_note(f"{where}. A kernel that is not meant for those can decline them")
            raise


def edge_notes(
    backend: type[Backend], edges: list[Edge], device: torch.device, phase: Phase
) -> list[Note]:
    """Says which edge batches the backend declines, if any."""
    declined = {
        edge.corners: reason
        for edge in edges
        if (reason := _why_declined(backend, edge, device, phase))
    }
    if not declined:
        return []
    return [
        CheckNote.EDGES_DECLINED.note(
            corners=", or with ".join(declined), reasons="; ".join(dict.fromkeys(declined.values()))
        )
    ]


def _why_declined(
    backend: type[Backend], edge: Edge, device: torch.device, phase: Phase
) -> str | None:
    workload = replace(edge.workload, inputs=Listed({0: edge.batch()}))  # for a function's trial
    reasons = (decline(backend, workload, device, name) for name in phase.passes)
    return next(filter(None, reasons), None)
