"""One bag of a batch, whose output is kept from every timed call and checked afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import bag_name, check_form

_LONGEST_BAG = 1024
_TRIES = 4
MOST_KEPT = 512


@dataclass(frozen=True)
class Spot:
    inputs: Inputs
    feature: int
    bag: int
    lookups: slice  # of the indices
    elements: slice  # of the flattened output
    # Made beforehand. A small tensor kept from each call would split the heap's freed blocks, and
    # the timed calls would pay for new pages.
    kept: torch.Tensor

    @property
    def table(self) -> int:
        return self.inputs.workload.feature_tables[self.feature]

    def name(self) -> str:
        return f"in a timed call, {bag_name(self.inputs, self.feature, self.bag)}"

    def keep(self, output: torch.Tensor, place: int) -> None:
        """Copy the bag's output. This runs between samples, so it never waits for the device."""
        check_form(self.inputs, output)
        self.kept[place].copy_(output.detach().reshape(-1)[self.elements])


def choose_spot(inputs: Inputs, features: Sequence[int], rng: np.random.Generator) -> Spot | None:
    candidates = list(filter(inputs.lookups, features))
    for feature in rng.permutation(candidates)[:_TRIES].tolist():
        span = inputs.span(feature)
        bags = np.array([inputs.bag_at(feature, int(rng.integers(span.start, span.stop)))])
        start, length = (int(bound[0]) for bound in inputs.bag_bounds(feature, bags))
        if length <= _LONGEST_BAG:
            first = int(inputs.output_starts(feature, inputs.tensor(bags)))
            dim = inputs.workload.dim[inputs.workload.feature_tables[feature]]
            lookups, elements = slice(start, start + length), slice(first, first + dim)
            kept = torch.empty(MOST_KEPT, dim, dtype=torch.float32, device=inputs.device)
            return Spot(inputs, feature, int(bags[0]), lookups, elements, kept)
    return None
