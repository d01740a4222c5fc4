"""One bag of each timed call, whose output is kept at once and checked afterwards."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from embbench.backends.protocol import Batch, to_device
from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import bag_name, check_form, expected_bags
from embbench.worker.verify.tolerance import check_close
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.layout import OutputLayout

_LONGEST_BAG = 1024
_TRIES = 4
_MOST_FEATURES = 32
MOST_KEPT = 512


@dataclass(frozen=True)
class Spot:
    inputs: Inputs
    feature: int
    bag: int
    lookups: slice  # of the indices

    @property
    def table(self) -> int:
        return self.inputs.workload.feature_tables[self.feature]

    @property
    def dim(self) -> int:
        return self.inputs.workload.dim[self.table]

    def name(self) -> str:
        return f"in a timed call, {bag_name(self.inputs, self.feature, self.bag)}"


@contextmanager
def as_it_is() -> Iterator[None]:
    """For reading a timed call's output. A torch mode that the kernel has left on could otherwise
    fill it in only now.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class KeptOutputs:
    def __init__(self, kernel: LoadedBackend) -> None:
        # Made beforehand. A small tensor kept from each call would split the heap's freed blocks,
        # and the timed calls would pay for new pages.
        self._values = torch.empty(MOST_KEPT, max(kernel.workload.dim), device=kernel.device)

    def keep(self, place: int, output: torch.Tensor, start: int, dim: int) -> None:
        self._values[place, :dim] = torch.Tensor.detach(output).reshape(-1)[start : start + dim]

    def read(self, places: list[int], dim: int) -> torch.Tensor:
        return self._values[places, :dim].double()


def choose_spot(inputs: Inputs, features: Sequence[int], rng: np.random.Generator) -> Spot | None:
    """A bag to watch in every training step. It avoids first bags, which may be salted."""
    candidates = list(filter(inputs.lookups, features))
    for feature in rng.permutation(candidates)[:_TRIES].tolist():
        span = inputs.span(feature)
        bag = inputs.bag_at(feature, int(rng.integers(span.start, span.stop)))
        if bag == inputs.bag_at(feature, span.start):
            bag = inputs.bag_at(feature, span.stop - 1)
        start, length = (int(bound[0]) for bound in inputs.bag_bounds(feature, np.array([bag])))
        if length <= _LONGEST_BAG:
            return Spot(inputs, feature, bag, slice(start, start + length))
    return None


@dataclass(frozen=True)
class NotedBag:
    """A bag of a fresh input, as it was before the call."""

    spot: Spot
    start: int  # in the flattened output
    ids: list[int]
    weights: list[float]


class RandomSpots:
    """Without training any bag can be recomputed, so each call has another one watched."""

    def __init__(self, kernel: LoadedBackend, seed: int) -> None:
        self._kernel = kernel
        self._random = random.Random(seed)
        features = range(kernel.workload.features)
        self._features = self._random.sample(features, min(len(features), _MOST_FEATURES))
        self._outputs = KeptOutputs(kernel)
        self._noted: list[NotedBag] = []

    def note(self, original: Inputs, batch: Batch) -> NotedBag | None:
        """`batch` is a fresh input that was made from `original`."""
        features = list(filter(original.lookups, self._features))
        if not features:
            return None
        feature = self._random.choice(features)
        span, fresh = original.span(feature), replace(original, batch=batch)
        bag = position = self._random.randrange(span.start, span.stop)
        length = 1
        if original.workload.pooling == "none":
            bag -= span.start
        else:
            # Half of the time a bag's chance is its share of the work. The other half reaches the
            # empty ones.
            if self._random.random() < 0.5:
                bag = int(fresh.bags_at(feature, batch.indices.new_tensor([position]).long())[0])
            else:
                bag = self._random.randrange(original.bag_count(feature))
            place = original.first_bag(feature) + bag
            position, end = batch.offsets[place : place + 2].tolist()
            length = end - position
        # Long bags are watched less often, which bounds the cost, but the first one always is.
        if length * self._random.random() > _LONGEST_BAG and self._noted:
            return None
        lookups, weights = slice(position, position + length), batch.per_sample_weights
        return NotedBag(
            Spot(original, feature, bag, lookups),
            int(original.output_starts(feature, original.tensor(np.array([bag])))),
            batch.indices[lookups].tolist(),
            [] if weights is None else weights[lookups].tolist(),
        )

    def keep(self, original: Inputs, noted: NotedBag | None, output: torch.Tensor) -> None:
        with as_it_is():
            check_form(original, output)
            if noted:
                self._outputs.keep(len(self._noted), output, noted.start, noted.spot.dim)
                self._noted.append(noted)
        if len(self._noted) == MOST_KEPT:
            self.check()

    def check(self) -> None:
        places: dict[int, list[int]] = {}
        for place, noted in enumerate(self._noted):
            places.setdefault(noted.spot.feature, []).append(place)
        for feature, own in places.items():
            bags = [self._noted[place] for place in own]
            inputs, rows_of = self._as_a_batch(feature, bags), self._kernel.tables.exact_rows
            expected, tolerance = expected_bags(inputs, feature, np.arange(len(bags)), rows_of)
            actual = self._outputs.read(own, bags[0].spot.dim)
            check_close(inputs.workload, actual, expected, tolerance, partial(_name_of, bags))
        self._noted.clear()

    def _as_a_batch(self, feature: int, bags: list[NotedBag]) -> Inputs:
        workload = self._kernel.workload
        matrix = np.zeros((workload.features, 1), dtype=np.int64)
        matrix[feature] = len(bags)
        weights = np.concatenate([bag.weights for bag in bags]).astype(np.float32)
        host = HostBatch(
            matrix,
            starts_of(np.array([len(bag.ids) for bag in bags])),
            np.concatenate([bag.ids for bag in bags]).astype(np.int64),
            weights if len(weights) else None,
        )
        batch = to_device(workload, host, self._kernel.device)
        return Inputs(workload, host, OutputLayout(workload, host), batch)


def _name_of(bags: list[NotedBag], row: int) -> str:
    return bags[row].spot.name()
