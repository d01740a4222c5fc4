"""A VBE batch as the distinct samples of a full batch, and that full batch with its repeats."""

from dataclasses import dataclass, replace

import numpy as np

from embbench.workload.batches import HostBatch, InverseIndices, starts_of
from embbench.workload.draws import Ints
from embbench.workload.steps import split_evenly

_ASSUMED = (
    "assumed: a rank's full batch is as large as its largest feature, "
    "and each other feature's bags repeat evenly to fill it"
)
_CAPTURED = "the captured inverse_indices"
_PARTLY_CAPTURED = (
    "the owning rank's captured inverse_indices, and assumed to be even on the other ranks"
)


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
