"""Batches on the host, and the batches of a job."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embbench.workload.draws import Floats, Ints, extended, rounded
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes

Weights = NDArray[np.float32]
InverseIndices = tuple[int, Ints]  # a rank, and by feature and sample the bag that stands for it
_NO_IDS = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class FeatureInput:
    """One feature's share of a batch.

    Its indices come in pieces, so that they need not all be in memory. They may be int32.
    """

    lengths: Ints
    index_chunks: Iterable[Ints]
    weights: Weights | None = None

    def ids(self) -> Ints:
        return np.concatenate([_NO_IDS, *self.index_chunks])


@dataclass(frozen=True, eq=False)
class HostBatch:
    """One call's input, in the order feature, rank, sample."""

    matrix: Ints
    offsets: Ints
    indices: Ints
    weights: Weights | None = None

    @cached_property
    def bag_starts(self) -> Ints:
        return starts_of(self.matrix.sum(axis=1))

    @cached_property
    def index_starts(self) -> Ints:
        return self.offsets[self.bag_starts]

    def offsets_of(self, feature: int) -> Ints:
        return self.offsets[self.bag_starts[feature] : self.bag_starts[feature + 1] + 1]

    def span_of(self, feature: int) -> slice:
        """Where a feature lies in `indices` and `weights`."""
        return slice(self.index_starts[feature], self.index_starts[feature + 1])

    def lookups_by_cell(self) -> Ints:
        return np.diff(self.offsets[starts_of(self.matrix.ravel())]).reshape(self.matrix.shape)

    def feature(self, number: int) -> FeatureInput:
        span = self.span_of(number)
        weights = None if self.weights is None else self.weights[span]
        return FeatureInput(np.diff(self.offsets_of(number)), [self.indices[span]], weights)

    def features(self) -> Iterator[FeatureInput]:
        return map(self.feature, range(len(self.matrix)))


def starts_of(counts: Ints | NDArray[np.bool_]) -> Ints:
    """The running total, from 0 to the whole."""
    starts = np.zeros(len(counts) + 1, dtype=np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def sums_of(values: Ints | NDArray[np.bool_], counts: Ints) -> Ints:
    """The sum of each run of values. The runs are as long as `counts` say, and shaped like them."""
    return np.diff(starts_of(values)[starts_of(counts.ravel())]).reshape(counts.shape)


def assemble(matrix: Ints, features: Iterable[FeatureInput]) -> HostBatch:
    """Where only some features have weights, the others get ones."""
    features = list(features)
    offsets = np.concatenate([[0], *(feature.lengths for feature in features)], dtype=np.int64)
    np.cumsum(offsets, out=offsets)
    indices = np.empty(offsets[-1], dtype=np.int64)
    is_weighted = any(feature.weights is not None for feature in features)
    weights = np.ones(len(indices), dtype=np.float32) if is_weighted else None
    filled = 0
    for feature in features:
        if weights is not None and feature.weights is not None:
            weights[filled : filled + len(feature.weights)] = feature.weights
        for chunk in feature.index_chunks:
            indices[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    return HostBatch(matrix, offsets, indices, weights)


def one_after_another(parts: Sequence[FeatureInput]) -> FeatureInput:
    weights = [part.weights for part in parts if part.weights is not None]
    return FeatureInput(
        np.concatenate([_NO_IDS, *(part.lengths for part in parts)]),
        [chunk for part in parts for chunk in part.index_chunks],
        np.concatenate(weights) if weights else None,
    )


def of_ranks(feature: FeatureInput, sizes: Ints, ranks: Iterable[int]) -> FeatureInput:
    """The bags of these ranks, in this order. `sizes` is the feature's row of the matrix."""
    by_rank = HostBatch(sizes[:, None], starts_of(feature.lengths), feature.ids(), feature.weights)
    return one_after_another(list(map(by_rank.feature, ranks)))


class Batches:
    """A batch for each of a job's `steps`, which is made when it is asked for.

    Only the sizes are pickled, so a workload is light to send. `shared.py` sends the ids.
    """

    steps: StepSizes
    has_ids = True  # if not, only the bags' lengths are real
    senders: Sequence[int] = ()  # the ranks whose samples one captured call got, even in one column

    def __init__(self, steps: StepSizes) -> None:
        self.steps = steps

    def feature(self, step: int, number: int) -> FeatureInput:
        raise NotImplementedError("only the sizes of these batches were sent to this process")

    def features(self, step: int) -> Iterator[FeatureInput]:
        return (self.feature(step, number) for number in range(self.steps.sizes.shape[1]))

    def inverse_indices(self, step: int) -> InverseIndices | None:
        return None

    def matrix(self, step: int) -> Ints:
        return self.steps.cells(step)

    def batch(self, step: int) -> HostBatch:
        return assemble(self.matrix(step), self.features(step))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self.steps,)


class Listed(Batches):
    """Batches that are in memory, by the numbers of their steps."""

    def __init__(
        self, batches: Mapping[int, HostBatch], inverse: Mapping[int, InverseIndices] | None = None
    ) -> None:
        sizes = np.stack([batch.matrix for batch in batches.values()])
        lookups = np.stack([batch.lookups_by_cell() for batch in batches.values()])
        super().__init__(StepSizes(sizes, np.array(list(batches), dtype=np.int64), lookups))
        self._batches, self._inverse = batches, inverse or {}

    def feature(self, step: int, number: int) -> FeatureInput:
        return self._batches[step].feature(number)

    def inverse_indices(self, step: int) -> InverseIndices | None:
        return self._inverse.get(step)


def in_rows(feature: FeatureInput, first: int, end: int, whole: int, most: int) -> FeatureInput:
    """With the ids in these rows of a table of `whole` rows. It keeps every bag, however empty.

    Ids are wrapped around the whole table and the shard, which --max-rows may cap at `most`.
    """
    if end - first == whole:
        rows = np.int64(min(whole, most))
        return replace(feature, index_chunks=(chunk % rows for chunk in feature.index_chunks))
    ids = feature.ids() % whole
    is_here = (ids >= first) & (ids < end)
    weights = None if feature.weights is None else feature.weights[is_here]
    return FeatureInput(sums_of(is_here, feature.lengths), [(ids[is_here] - first) % most], weights)


def borrowed(
    wanted: StepSizes,
    step: int,
    number: int,
    lend: Callable[[int, int], FeatureInput],
    *,
    is_scaled: bool = False,
) -> FeatureInput:
    """A feature in a step of which only the `wanted` sizes and lookups are known.

    It takes its bags and ids from the nearest kept steps, as `lend(step, number)` gives them. That
    of a scaled job may need far more ids than those have.
    """
    assert wanted.lookups is not None
    cells = wanted.position_of(step), number
    sizes, lookups = wanted.sizes[cells], wanted.lookups[cells]
    count, parts = int(lookups.sum()), []
    lent = wanted.kept or (wanted.numbers.tolist() if is_scaled else ())
    for other in sorted(lent, key=lambda other: abs(other - step)):
        parts.append(lend(other, number))
        if sum(part.lengths.sum() for part in parts) >= count:
            break
    # np.resize starts over where there are too few values, and gives zeros for none.
    real = one_after_another(parts)
    lengths = adding_up_to(lookups, sizes, np.resize(real.lengths, sizes.sum()))
    ids = real.ids()
    if is_scaled and 0 < len(ids) < count:
        ids = extended(ids, count, step)
    weights = None if real.weights is None else np.resize(real.weights, count)
    return FeatureInput(lengths, [np.resize(ids, count)], weights)


def adding_up_to(lookups: Ints, sizes: Ints, lengths: Ints) -> Ints:
    """One feature's bag lengths, stretched so that each rank's `sizes` bags hold its `lookups`."""
    by_rank = zip(lookups, np.split(lengths, sizes.cumsum()[:-1]), strict=True)
    return np.concatenate(
        [shared_out(total, bags if bags.any() else bags + 1) for total, bags in by_rank]
    )


def shared_out(total: int, weights: Floats | Ints) -> Ints:
    """Whole numbers in proportion to the weights, which add up to the total."""
    running = weights.cumsum()
    if not running.size or not running[-1]:
        return np.zeros(weights.shape, dtype=np.int64)
    shares = rounded(running * (total / running[-1]))
    shares[1:] -= shares[:-1].copy()
    return shares.reshape(weights.shape)


def inputs_sha256(workload: Workload, batches: Sequence[HostBatch]) -> str:
    digest = hashlib.sha256()
    for shape in (workload.rows, workload.dim, workload.feature_tables):
        digest.update(np.array([len(shape), *shape], dtype="<i8").data)
    for batch in batches:
        for array in (batch.matrix.ravel(), batch.offsets, batch.indices, batch.weights):
            if array is not None:
                digest.update(len(array).to_bytes(8, "little"))
                digest.update(np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
