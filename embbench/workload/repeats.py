"""Bags that repeat within a rank's batch, which VBE looks up only once.

A VBE batch is expanded to the full batch that it stands for, and a fixed batch is searched for
repeats. Bags repeat before a model is sharded. So the ids are searched as the file has them,
whatever rows a plan or --max-rows leaves to a call, and a table's row shards are searched together.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from embbench.workload.batches import (
    Batches,
    FeatureInput,
    HostBatch,
    InverseIndices,
    starts_of,
    sums_of,
)
from embbench.workload.byte_counts import element_bytes
from embbench.workload.draws import Floats, Ints
from embbench.workload.inputs import (
    at_one_step,
    batches_of,
    changed,
    steps_of,
    stored_batches,
    typical_number,
)
from embbench.workload.model import without_columns
from embbench.workload.spec import Workload
from embbench.workload.steps import split_evenly
from embbench.workload.summary import VbeSaving

_ASSUMED = (
    "assumed: a rank's full batch is as large as its largest feature, "
    "and each other feature's bags repeat evenly to fill it"
)
_CAPTURED = "the captured inverse_indices"
_PARTLY_CAPTURED = (
    "the owning rank's captured inverse_indices, and assumed to be even on the other ranks"
)

Hashes = NDArray[np.uint64]
_SCRAMBLERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


@dataclass(frozen=True)
class Deduplicated:
    batch: HostBatch
    # For each rank: which of a feature's bags each sample of the full batch is, [features,
    # samples].
    inverse_indices: list[Ints]
    is_real: bool = False  # whether the repeats are the job's, at least on one rank
    basis: str = ""  # where they come from, in words

    @property
    def full_sizes(self) -> list[int]:
        return [rows.shape[1] for rows in self.inverse_indices]

    def repeated(self) -> HostBatch:
        """The lookups that a model without VBE makes."""
        firsts = _first_bags(self.batch)
        bags = [firsts[:, [rank]] + rows for rank, rows in enumerate(self.inverse_indices)]
        matrix = np.tile(self.full_sizes, (len(firsts), 1))
        return bags_of(self.batch, np.concatenate(bags, axis=1).ravel(), matrix)

    def without_repeats(self) -> "Deduplicated":
        """The same full batch, were every sample distinct."""
        features = len(self.batch.matrix)
        each_itself = [np.tile(np.arange(samples), (features, 1)) for samples in self.full_sizes]
        return Deduplicated(self.repeated(), each_itself)

    def all_repeats(self) -> "Deduplicated":
        """The same full batch, were a rank's samples all alike."""
        matrix = np.minimum(self.batch.matrix, 1)
        batch = bags_of(self.batch, _first_bags(self.batch)[matrix > 0], matrix)
        return Deduplicated(batch, [np.zeros_like(rows) for rows in self.inverse_indices])


def deduplicated(
    batch: HostBatch, captured: InverseIndices | None, least_size: int = 0
) -> Deduplicated:
    """Without a capture, each bag repeats equally often and in a row, like one user's samples.

    `least_size` is a rank's full batch, where a planner gives features less.
    """
    matrix, real = batch.matrix, {}
    if captured and captured[1].size:
        rank, inverse = captured
        kept_bags = inverse.max(axis=1) + 1
        if matrix.shape[1] == 1:
            # Where every rank keeps as many samples, TorchRec joins them into one fixed batch.
            ranks = max(1, int(matrix[0, 0] // kept_bags[0]))
            matrix, rank = split_evenly(matrix[:, 0], ranks), min(rank, ranks - 1)
        if rank < matrix.shape[1] and (matrix[:, rank] == kept_bags).all():  # not after --ranks
            batch, real = replace(batch, matrix=matrix), {rank: inverse}
    basis = _ASSUMED
    if least_size:
        basis = (
            f"assumed: each feature's bags repeat evenly to fill the plan's batch of {least_size:,}"
        )
    elif real:
        basis, least_size = (
            _CAPTURED if matrix.shape[1] == 1 else _PARTLY_CAPTURED,
            inverse.shape[1],
        )
    full_sizes = np.maximum(batch.matrix.max(axis=0), least_size)
    # Samples that lack a feature all share one empty bag.
    is_lacking = (batch.matrix == 0) & (full_sizes > 0)
    lengths = np.insert(np.diff(batch.offsets), _first_bags(batch)[is_lacking], 0)
    batch = replace(batch, matrix=batch.matrix + is_lacking, offsets=starts_of(lengths))
    inverse_indices = [
        real.get(rank, np.arange(samples) * batch.matrix[:, [rank]] // max(1, samples))
        for rank, samples in enumerate(full_sizes.tolist())
    ]
    return Deduplicated(batch, inverse_indices, bool(real), basis)


def _first_bags(batch: HostBatch) -> Ints:
    return starts_of(batch.matrix.ravel())[:-1].reshape(batch.matrix.shape)


def bags_of(batch: HostBatch, bags: Ints, matrix: Ints) -> HostBatch:
    lengths = np.diff(batch.offsets)[bags]
    offsets = starts_of(lengths)
    places = np.repeat(batch.offsets[bags] - offsets[:-1], lengths) + np.arange(offsets[-1])
    weights = None if batch.weights is None else batch.weights[places]
    return HostBatch(matrix, offsets, batch.indices[places], weights)


@dataclass(frozen=True)
class _Repeats:
    """Of one feature in one step."""

    sizes: Ints  # each rank's bags
    is_first: NDArray[np.bool_]  # for each bag: whether none before it on its rank is equal
    inverse: Ints  # for each bag: which of its rank's distinct bags it is
    lookups: int
    distinct_lookups: int


# One feature's ids, by the rows that they are in: the batches that hold them, and its number there.
_Pieces = dict[range, tuple[Batches, int]]


class RepeatFinder:
    """For the kernel calls of one model. A feature is searched once, however many shards it has."""

    def __init__(self, calls: Sequence[Workload]) -> None:
        self.calls = calls
        self._pieces: dict[Hashable, _Pieces] = defaultdict(dict)
        self._found = cache(self._search)
        for call in filter(_has_real_ids, calls):
            uncut = changed(call, max_rows=None, row_ranges=(), rows=(2**62,) * call.tables)
            for feature, identity in enumerate(_identities(call)):
                shard = call.shards[call.feature_tables[feature]] if call.shards else None
                rows = range(*shard.row_range) if shard and not call.row_ranges else range(2**62)
                self._pieces[identity].setdefault(rows, (batches_of(uncut), feature))

    def _step_of(self, call: Workload) -> int | None:
        """The step nearest to the typical one in which all its features have whole, real bags."""
        if not _has_real_ids(call):
            return None
        sources = set[Batches]()
        for table, identity in zip(call.feature_tables, _identities(call), strict=True):
            pieces = self._pieces[identity]
            if call.shards and sum(map(len, pieces)) < call.shards[table].rows:
                return None
            sources.update(batches for batches, _ in pieces.values())
        steps = set(steps_of(call).made_in())
        steps = steps.intersection(
            *(each.steps.kept for each in sources if each.steps.kept is not None)
        )
        typical = typical_number(call)
        return min(sorted(steps), key=lambda step: abs(step - typical), default=None)

    def duplications(self, call: Workload) -> list[float | None]:
        """Each feature's lookups over those of its distinct bags."""
        return [
            each.lookups / each.distinct_lookups if each.lookups else None
            for each in self._repeats(call)
        ] or [None] * call.features

    def savings(self, calls: Iterable[Workload]) -> list[VbeSaving]:
        """Of the pooled features, the largest first. A call counts as often as it is made."""
        figures = defaultdict(list)
        counted = set()
        for call in calls:
            identities = _identities(call)
            for feature, repeats in enumerate(
                self._repeats(call) if call.pooling != "none" else ()
            ):
                if identities[feature] not in counted:
                    counted.add(identities[feature])
                    name = without_columns(call.feature_name(feature))
                    figures[name].append(_figures(call, feature, repeats))
        savings = []
        for name, parts in figures.items():
            lookups, saved_lookups, saved_bytes = np.sum(parts, axis=0).tolist()
            if saved_lookups or saved_bytes:
                duplication = lookups / (lookups - saved_lookups) if lookups else 1.0
                counts = map(round, (lookups, saved_lookups, saved_bytes))
                savings.append(VbeSaving(name, duplication, *counts))
        return sorted(
            savings, key=lambda each: (-each.saved_lookups, -each.saved_bytes, each.feature)
        )

    def is_fixed(self, call: Workload) -> bool:
        """Whether it could be searched, and has a bag of each feature for each sample."""
        return len({each.sizes.tobytes() for each in self._repeats(call)}) == 1

    def deduplicated(self, call: Workload) -> Deduplicated:
        """A fixed batch as VBE would look it up."""
        step, features = self._step_of(call), self._repeats(call)
        assert step is not None
        sizes = np.stack([each.sizes for each in features])
        is_first = np.concatenate([each.is_first for each in features])

        full = batches_of(at_one_step(call, step)).batch(step)
        inverse = np.stack([each.inverse for each in features])
        return Deduplicated(
            bags_of(full, np.flatnonzero(is_first), sums_of(is_first, sizes)),
            np.split(inverse, sizes[0].cumsum()[:-1], axis=1),
            is_real=True,
            basis=f"those found in the real ids of step {step}",
        )

    def _repeats(self, call: Workload) -> list[_Repeats]:
        """Of each feature, or of none if the call cannot be searched."""
        if (step := self._step_of(call)) is None:
            return []
        return [self._found(identity, step, len(_senders(call))) for identity in _identities(call)]

    def _search(self, identity: Hashable, step: int, senders: int) -> _Repeats:
        pieces = self._pieces[identity]
        batches, feature = next(iter(pieces.values()))
        sizes = batches.matrix(step)[feature]
        if len(sizes) == 1 and senders:  # a fixed batch has every rank's samples in one column
            sizes = split_evenly(sizes[0], senders)
        # Starting from its rank, a bag's hash can equal only those of the same rank's bags.
        hashes = np.arange(len(sizes), dtype=np.uint64).repeat(sizes)
        lengths = np.zeros(len(hashes), dtype=np.int64)
        for rows, (batches, feature) in pieces.items():
            bags = batches.feature(step, feature)
            hashes += _hashes(bags, rows.start)
            lengths += bags.lengths
        _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
        is_first = firsts[groups] == np.arange(len(hashes))
        distinct_before = starts_of(is_first)
        inverse = distinct_before[firsts[groups]] - distinct_before[starts_of(sizes)[:-1]].repeat(
            sizes
        )
        return _Repeats(sizes, is_first, inverse, int(lengths.sum()), int(lengths[is_first].sum()))


def _has_real_ids(call: Workload) -> bool:
    """A scaled batch is filled up with copies, which never repeated in the job."""
    stored = stored_batches(call)
    return bool(stored and stored.has_ids and not call.batch_scale)


def _senders(call: Workload) -> Sequence[int]:
    stored = stored_batches(call)
    return stored.senders if stored else ()


def _identities(call: Workload) -> list[Hashable]:
    """For each feature, a key that is equal in all the shards that get the same bags."""
    if not call.shards:
        return [(call.name, feature) for feature in range(call.features)]
    samples = call.served_ranks, tuple(_senders(call)), call.layout
    readers = Counter[int]()
    identities: list[Hashable] = []
    for table in call.feature_tables:
        shard, readers[table] = call.shards[table], readers[table] + 1
        identities.append((shard.module, shard.table, shard.call, readers[table], samples))
    return identities


def _hashes(bags: FeatureInput, first_row: int) -> Hashes:
    """For each bag, the sum of a hash of each id with its place and weight.

    Among a million different bags, two share their 64 bits once in 30 million batches.
    """
    starts = starts_of(bags.lengths)
    places = np.arange(1, starts[-1] + 1) - starts[:-1].repeat(bags.lengths)
    hashes = (bags.ids() + first_row).view(np.uint64) * _SCRAMBLERS[0]
    hashes += places.view(np.uint64) * _SCRAMBLERS[1]
    if bags.weights is not None:
        hashes += bags.weights.view(np.uint32).astype(np.uint64) * _SCRAMBLERS[2]
    for scrambler in _SCRAMBLERS:
        hashes ^= hashes >> np.uint64(32)
        hashes *= scrambler
    return sums_of(hashes.view(np.int64), bags.lengths).view(np.uint64)


def _figures(call: Workload, feature: int, repeats: _Repeats) -> Floats:
    """Its lookups, the repeated ones, and their ids' and pooled rows' bytes, in the mean step."""
    table = call.feature_tables[feature]
    shard = call.shards[table] if call.shards else None
    saved_lookups = repeats.lookups - repeats.distinct_lookups
    id_bytes = element_bytes(call.index_dtype) + 4 * call.weighted
    row_bytes = (shard.dim if shard else call.dim[table]) * element_bytes(call.output_dtype)
    saved_bytes = saved_lookups * id_bytes + int((~repeats.is_first).sum()) * row_bytes
    is_exchanged = not (shard and shard.is_copy)
    return np.multiply(
        [repeats.lookups, saved_lookups, saved_bytes * is_exchanged], call.part.frequency
    )
