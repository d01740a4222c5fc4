"""Checks a kernel that trains: before, during and after its timing.

Before the timing, the kernel takes a step on a crafted batch (crafted.py). In a case's first
process it then takes steps on real batches, and every row that they touch is checked.

During the timing, a check would disturb the caches and the clock. So we only note which batch each
step's input was shuffled from (fresh.py) and which visit to it this was, and keep one bag of
its output. Later the sampled reference (shadow.py) replays the noted steps, and is compared with
the kept bags and the backend's rows.

After the timing, the kernel takes one more step, with other indices written into the memory of a
batch that it has seen. A kernel that was fast because it reused earlier work fails there.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import torch

from embbench.worker.fresh import FreshBatch
from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.verify import crafted
from embbench.worker.verify.checks import (
    MANY_LOOKUPS,
    PhaseChecks,
    during,
    leaving_unchanged,
    share_of,
)
from embbench.worker.verify.deferred import DeferredWork
from embbench.worker.verify.gradients import LARGEST_GRADIENT, Pattern, Step
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import RowSource, check_form, check_output
from embbench.worker.verify.row_gradients import VisitGradients
from embbench.worker.verify.rows import check_rows, present_rows
from embbench.worker.verify.shadow import Shadow
from embbench.worker.verify.spots import MOST_KEPT, KeptOutputs, Spot, as_it_is
from embbench.worker.verify.weight_gradients import expected_weight_gradients

_SHADOW_ELEMENTS = 2**13
# Rounding adds up from step to step, so the rows are read and taken over this often. No more
# often, because reading them would let a kernel finish deferred work off the clock.
_STEPS_BETWEEN_READS = MOST_KEPT


@dataclass(frozen=True, slots=True)
class _TimedStep:
    number: int
    visit: int
    salts: tuple[int, ...]  # with -1 for a row that the sampled reference does not hold
    is_watched: bool


class TrainingChecks(PhaseChecks):
    """Timed steps are only noted, and the reference catches up later, so they are not disturbed."""

    def __init__(self, kernel: LoadedBackend, process: int, rank: int) -> None:
        super().__init__(kernel, process)
        self._pattern = Pattern.drawn(kernel.workload, kernel.device, seed=rank)
        self._timed_pattern = self._pattern.cancelling(kernel.workload.max_gradient)
        self._visits = dict.fromkeys(self._batches, 0)
        elements = _SHADOW_ELEMENTS if process else 4 * _SHADOW_ELEMENTS
        self._shadow = Shadow(kernel, self._batches, elements, seed=process)
        self._timed_steps: list[_TimedStep] = []
        # The steps on crafted batches, by step number. The rows that only these steps touch are all
        # checked at the end. It stays empty if there are too many lookups for that.
        self._crafted_steps: dict[int, Step] = {}
        self._shufflers = cache(partial(kernel.shuffler, trains=True))
        self._outputs = KeptOutputs(kernel)
        self._charged_reads: list[tuple[int, torch.Tensor]] = []
        first = next(iter(self._batches))
        self.deferred = DeferredWork(kernel, first, partial(self.timed, first))
        self._gradients_of = lru_cache(maxsize=256)(self._timed_gradients)
        self._present_rows: RowSource = partial(present_rows, kernel)

    def before_timing(self) -> None:
        if self._shadow.steps:  # an earlier phase has trained the rows, and ended with a check
            return
        self._kernel.backend.start_training()
        if self._process == 0:
            self._check_all_rows(self._check_gradient_scale())
        elif len(self._first.batch.indices) <= MANY_LOOKUPS:
            self._check_gradient_scale()

    def _check_gradient_scale(self) -> Step:
        """Take a step with a tiny gradient, which must come while the optimizer's state is zero.
        Returns the step, so that later checks can replay it.
        """
        real, probes = self._first, crafted.find_probes(self._first)
        other = crafted.crafted(real, probes)
        with crafted.in_the_memory_of(real, other):
            step = Step(real, self._pattern.signs(), probes)
            self._take(step, self._kernel.tables.exact_rows)
            step = self._shadow.first_step(step)
            with during(f"after a step with a tiny gradient, on {crafted.IDS}"):
                if self._process == 0:  # first, since its reason says more
                    check_rows(self._kernel, {0: step})
                self._shadow.check_rows()
        return replace(step, inputs=other)

    def _check_all_rows(self, probe: Step) -> None:
        steps = {0: probe}
        for number in self._chosen:
            step = Step(self._batches[number], self._pattern.shifted(len(steps)))
            steps[len(steps)] = step
            self._take(step, self._present_rows)
            self._shadow.step(self._shadow.gradients(step))
        with during(f"after {len(steps)} steps"):
            check_rows(self._kernel, steps)
            self._shadow.check_rows()
        if sum(len(inputs.batch.indices) for inputs in self._batches.values()) <= MANY_LOOKUPS:
            self._crafted_steps[0] = probe

    def _take(self, step: Step, rows_of: RowSource) -> None:
        with during("in training"):
            lookup = self._checked_forward(step, rows_of)
        self._checked_backward(step, lookup)

    def _checked_forward(self, step: Step, rows_of: RowSource) -> Lookup:
        lookup = Lookup(self._kernel.backend, step.inputs.batch)
        with leaving_unchanged(step.inputs):
            lookup.forward()
        share = share_of(step.inputs, self._elements)
        check_output(step.inputs, lookup.output, rows_of, share, self._process)
        return lookup

    def _checked_backward(self, step: Step, lookup: Lookup) -> None:
        expected = None
        has_weight_gradients = self._kernel.workload.weight_gradients and len(lookup.batch.indices)
        if has_weight_gradients and step.probes is None:
            share = share_of(step.inputs, self._elements)
            expected = expected_weight_gradients(step, self._present_rows, share, self._process)
        lookup.gradient = step.gradient()
        with leaving_unchanged(step.inputs):
            lookup.backward()
        if expected:
            expected.check(self._kernel.backend.read_weight_gradients())

    def charge_deferred_work(self) -> None:
        self._charged_reads = self._charged_reads or self.deferred.reads_to_charge()

    @contextmanager
    def timed(self, number: int, call: int | None = None) -> Iterator[Lookup]:
        inputs, shuffler = self._batches[number], self._shufflers(number)
        call = self._call_number(call)
        visit = self._visits[number] = self._visits[number] + 1
        spot = self._shadow.spots.get(number)
        if spot and spot.feature in shuffler.salted_features:
            spot = spot if spot.lookups.start > inputs.span(spot.feature).start else None
        # In a function of its own, so that no name here keeps the gradient alive. On real ranks the
        # all-to-all replaces it.
        lookup, start = self._lookup(inputs, shuffler.draw(call), visit, spot)
        yield lookup
        with as_it_is():
            check_form(inputs, lookup.output)
            if spot:
                self._outputs.keep(len(self._timed_steps), lookup.output, start, spot.dim)
        salts = tuple(map(self._shadow.row_if_held, shuffler.salted_features, shuffler.salts(call)))
        if salts:  # these rows are no longer touched by the crafted steps alone
            self._crafted_steps.clear()
        self._timed_steps.append(_TimedStep(number, visit, salts, spot is not None))
        if len(self._timed_steps) == _STEPS_BETWEEN_READS:
            self._catch_up()

    def _lookup(
        self, inputs: Inputs, fresh: FreshBatch, visit: int, spot: Spot | None
    ) -> tuple[Lookup, int]:
        """A step on the fresh input, and where in its output the watched bag now starts."""
        starts, dims = inputs.all_output_starts()
        gradient = self._timed_pattern.moved(
            inputs.layout.shape, starts, dims, fresh.origins, visit
        )
        lookup = Lookup(self._kernel.backend, fresh.batch, gradient, reads=self._charged_reads)
        if spot is None:
            return lookup, 0
        return lookup, int(starts[fresh.origins == inputs.first_bag(spot.feature) + spot.bag])

    def _timed_gradients(self, number: int, salts: tuple[int, ...]) -> VisitGradients:
        batch = self._shufflers(number).salted(list(salts))
        inputs = replace(self._batches[number], batch=batch)
        return self._shadow.visit_gradients(Step(inputs, self._timed_pattern))

    def _replay(self) -> None:
        for place, step in enumerate(self._timed_steps):
            if step.is_watched:
                dim = self._shadow.spots[step.number].dim
                with during("in training", "; were its rows stale, or an earlier update wrong?"):
                    self._shadow.check_spot(step.number, self._outputs.read([place], dim)[0])
            self._shadow.step(self._gradients_of(step.number, step.salts).on(step.visit))
        self._timed_steps.clear()

    def _catch_up(self) -> None:
        self._replay()
        with during(f"after {self._shadow.steps:,} steps"):
            self._shadow.check_rows()

    def after_timing(self) -> None:
        self._check_inputs_unchanged()
        self._catch_up()
        real = self._first
        other = crafted.crafted(real, crafted.find_probes(real))
        hint = (
            ". Check that the gradients of a repeated row are summed, and that no work is reused "
            "from an earlier call"
        )
        with (
            during("with other indices in the same memory", hint),
            crafted.in_the_memory_of(real, other),
        ):
            step = Step(real, self._visible_pattern())
            self._take(step, self._present_rows)
            self._shadow.step(self._shadow.gradients(step))
            self._shadow.check_rows()
        if self._crafted_steps:
            self._crafted_steps[self._shadow.steps - 1] = replace(step, inputs=other)
            with during("in a step after the timing"):
                check_rows(self._kernel, self._crafted_steps, list(self._batches.values()))

    def _visible_pattern(self) -> Pattern:
        """Adagrad's steps shrink as its state grows, until a 16-bit row would not show one."""
        pattern = self._pattern.shifted(-1)
        if "adagrad" not in self._kernel.workload.optimizer:
            return pattern.times(2)  # beyond 1, where clipping would show
        factor = min(math.sqrt(self._shadow.steps), LARGEST_GRADIENT / pattern.largest)
        return pattern.times(2.0 ** math.floor(math.log2(factor)))
