"""The checks of a kernel that has not been trained."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from embbench.worker.kernel import LoadedBackend, Lookup
from embbench.worker.verify import crafted
from embbench.worker.verify.checks import (
    SAMPLE_ELEMENTS,
    PhaseChecks,
    during,
    leaving_unchanged,
    share_of,
)
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import check_output, expected_bags
from embbench.worker.verify.spots import MOST_KEPT, Spot, choose_spot
from embbench.worker.verify.tolerance import check_close


class InferenceChecks(PhaseChecks):
    def __init__(self, kernel: LoadedBackend, process: int) -> None:
        super().__init__(kernel, process)
        rng, features = np.random.default_rng(process), range(kernel.workload.features)
        self._spots = {n: choose_spot(inputs, features, rng) for n, inputs in self._batches.items()}
        self._kept: Counter[int] = Counter()  # by batch, the outputs that wait to be checked

    def before_timing(self) -> None:
        for number in self._chosen:
            inputs = self._batches[number]
            self._check_call(inputs, share_of(inputs, self._elements) if self._process else 1)

    @contextmanager
    def timed(self, number: int) -> Iterator[Lookup]:
        lookup = Lookup(self._kernel.backend, self._batches[number].batch)
        yield lookup
        if spot := self._spots[number]:
            spot.keep(lookup.output, self._kept[number])
            self._kept[number] += 1
            if self._kept[number] == MOST_KEPT:
                self._check_kept(spot, self._kept.pop(number))

    @contextmanager
    def timed_unseen(self, number: int) -> Iterator[Lookup]:
        inputs = crafted.unseen(self._first, number)
        lookup = Lookup(self._kernel.backend, inputs.batch)
        yield lookup
        if number == 0:
            with during("on a new batch"):
                self._check(inputs, lookup.output, share_of(inputs, SAMPLE_ELEMENTS))

    def after_timing(self) -> None:
        self._check_inputs_unchanged()
        for number, spot in self._spots.items():
            if spot and number in self._kept:
                self._check_kept(spot, self._kept.pop(number))
        inputs = self._batches[self._chosen[0]]
        share = share_of(inputs, self._elements)
        with during("after the timing"):
            self._check_call(inputs, share)
        decoy = crafted.crafted(inputs, crafted.find_probes(inputs))
        with (
            during("with other indices in the same memory", "; is an earlier call's work reused?"),
            crafted.in_the_memory_of(inputs, decoy),
        ):
            self._check_call(inputs, share)

    def _check_call(self, inputs: Inputs, share: float) -> None:
        with leaving_unchanged(inputs):
            output = self._kernel.backend.forward(inputs.batch)
        self._check(inputs, output, share)

    def _check(self, inputs: Inputs, output: torch.Tensor, share: float) -> None:
        check_output(inputs, output, self._kernel.tables.exact_rows, share, self._process)

    def _check_kept(self, spot: Spot, count: int) -> None:
        actual, rows_of = spot.kept[:count].double(), self._kernel.tables.exact_rows
        expected, tolerance = expected_bags(
            spot.inputs, spot.feature, np.array([spot.bag]), rows_of
        )
        workload = self._kernel.workload
        check_close(workload, actual, expected.expand_as(actual), tolerance, lambda _: spot.name())
