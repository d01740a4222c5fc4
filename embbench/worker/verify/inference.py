"""The checks of a kernel that has not been trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import torch

from embbench.backends.protocol import Batch
from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.verify import crafted
from embbench.worker.verify.checks import (
    PhaseChecks,
    during,
    leaving_unchanged,
    share_of,
)
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import check_output
from embbench.worker.verify.spots import NotedBag, RandomSpots
from embbench.worker.verify.tolerance import WrongResultError

_MOST_DRAWN_AHEAD = 2**20  # indices and offsets


class InferenceChecks(PhaseChecks):
    def __init__(self, kernel: LoadedBackend, process: int) -> None:
        super().__init__(kernel, process)
        self._shufflers = cache(partial(kernel.shuffler, trains=False))
        self._spots = RandomSpots(kernel, process)
        self._drawn: dict[int | None, tuple[Batch, NotedBag | None]] = {}  # by call

    def before_timing(self) -> None:
        for number in self._chosen:
            inputs = self._batches[number]
            self._check_call(inputs, share_of(inputs, self._elements) if self._process else 1)

    def draw_ahead(self, numbers_by_call: dict[int, int]) -> None:
        """Makes the inputs of the next samples, as far as they fit in a few megabytes."""
        room = _MOST_DRAWN_AHEAD
        for call, number in numbers_by_call.items():
            if original := self._batches.get(number):
                room -= len(original.batch.indices) + len(original.batch.offsets)
                if room < 0:
                    return
                self._drawn[call] = self._draw(number, call)

    def _draw(self, number: int, call: int | None) -> tuple[Batch, NotedBag | None]:
        batch = self._shufflers(number).draw(self._call_number(call)).batch
        return batch, self._spots.note(self._batches[number], batch)

    @contextmanager
    def timed(self, number: int, call: int | None = None) -> Iterator[Lookup]:
        batch, noted = self._drawn.pop(call) if call in self._drawn else self._draw(number, call)
        lookup = Lookup(self._kernel.backend, batch)
        yield lookup
        self._spots.keep(self._batches[number], noted, lookup.output)

    def after_timing(self) -> None:
        self._check_inputs_unchanged()
        self._spots.check()
        inputs = self._batches[self._chosen[0]]
        share = share_of(inputs, self._elements)
        with during("after the timing"):
            self._check_call(self._fresh_inputs(self._chosen[0]), share)
        decoy = crafted.crafted(inputs, crafted.find_probes(inputs))
        with crafted.in_the_memory_of(inputs, decoy):
            self._check_crafted(inputs, share)

    def _check_crafted(self, inputs: Inputs, share: float) -> None:
        hint = ". Check that no work is reused from an earlier call"
        try:
            with during("with other indices in the same memory", hint):
                self._check_call(inputs, share)
        except WrongResultError:
            # If these ids fail in new memory too, then they are the cause, and no cache is.
            with during(f"on {crafted.IDS}"):
                self._check_call(crafted.in_new_memory(inputs), share)
            raise

    def _fresh_inputs(self, number: int) -> Inputs:
        """An input that the kernel cannot tell from a timed one."""
        original = self._batches[number]
        batch = self._shufflers(number).draw(self._call_number(None)).batch
        host = replace(original.host, offsets=batch.offsets.to("cpu", torch.int64).numpy())
        return replace(original, host=host, batch=batch)

    def _check_call(self, inputs: Inputs, share: float) -> None:
        with leaving_unchanged(inputs):
            output = self._kernel.backend.forward(inputs.batch)
        check_output(inputs, output, self._kernel.tables.exact_rows, share, self._process)
