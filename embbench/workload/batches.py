"""Batches on the host, and how a workload's seed draws them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from embbench.workload.draws import CHUNK, Ints, Purpose, sizes, stream, uniform
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes
from embbench.workload.zipf import RowSampler, Skew


@dataclass(frozen=True)
class FeatureInput:
    """One feature's share of a batch.

    Its indices come in pieces, so that they need not all be in memory.
    """

    lengths: Ints
    index_chunks: Iterable[Ints]


@dataclass(frozen=True, eq=False)
class HostBatch:
    """One call's input, in the order feature, rank, sample."""

    matrix: Ints
    offsets: Ints
    indices: Ints
    weights: NDArray[np.float32] | None = None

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

    def features(self) -> Iterator[FeatureInput]:
        for feature in range(len(self.matrix)):
            yield FeatureInput(
                np.diff(self.offsets_of(feature)), [self.indices[self.span_of(feature)]]
            )


def sizes_of(batches: Mapping[int, HostBatch]) -> StepSizes:
    """`batches` are by the number of their step."""
    lookups = [batch.lookups_by_cell() for batch in batches.values()]
    matrices = [batch.matrix for batch in batches.values()]
    return StepSizes(np.stack(matrices), np.array(list(batches), dtype=np.int64), np.stack(lookups))


def starts_of(counts: Ints) -> Ints:
    """The running total, from 0 to the whole."""
    starts = np.zeros(len(counts) + 1, dtype=np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def split_evenly(totals: Ints, ranks: int) -> Ints:
    """Each total as a new last axis of `ranks` shares. The first ranks take what is left over."""
    each, left_over = np.divmod(totals[..., None], ranks)
    shares: Ints = each + (np.arange(ranks) < left_over)
    return shares


def draw_matrices(workload: Workload) -> list[Ints]:
    """The matrix of each batch."""
    if workload.step_sizes:
        return [np.array(matrix, dtype=np.int64) for matrix in workload.step_sizes]
    if workload.batch_sizes is not None:
        return [np.array(workload.batch_sizes, dtype=np.int64)] * workload.batches
    if workload.redraw:
        return [_draw_matrix(workload, batch) for batch in range(workload.batches)]
    return [_draw_matrix(workload, 0)] * workload.batches


def distinct_matrices(workload: Workload) -> list[Ints]:
    """The matrix of each batch, or a single one if all batches share it."""
    return draw_matrices(workload if workload.redraw else replace(workload, batches=1))


def timed_steps(workload: Workload) -> StepSizes | None:
    job = workload.job
    return job.at(np.searchsorted(job.numbers, workload.steps)) if job and workload.steps else job


def batch_counts(workload: Workload) -> list[tuple[Ints, Ints]]:
    """The bags and the lookups of each feature, for each timed batch that differs in them."""
    if workload.trace and (steps := timed_steps(workload)) and steps.lookups is not None:
        return list(zip(steps.sizes.sum(axis=2), steps.lookups.sum(axis=2), strict=True))
    each_bags = [matrix.sum(axis=1) for matrix in distinct_matrices(workload)]
    return [
        (bags, np.minimum(bags * workload.bag_size, 2**62).round().astype(np.int64))
        for bags in each_bags
    ]


def draw_matrix_rows(workload: Workload, batch: int) -> Iterator[Ints]:
    bits = stream(workload.seed, Purpose.MATRIX, batch)
    for mean, std in zip(workload.batch_size, workload.batch_std, strict=True):
        yield sizes(bits, workload.ranks, mean, std, workload.batch_dist)


def _draw_matrix(workload: Workload, batch: int) -> Ints:
    return np.stack(list(draw_matrix_rows(workload, batch)))


def draw_features(workload: Workload, batch: int, matrix: Ints) -> Iterator[FeatureInput]:
    for feature, bags in enumerate(matrix.sum(axis=1).tolist()):
        bits = stream(workload.seed, Purpose.BAGS, batch, feature)
        lengths = sizes(bits, bags, workload.bag_size[feature], workload.bag_std[feature])
        yield FeatureInput(lengths, draw_indices(workload, batch, feature, int(lengths.sum())))


def skew_of(workload: Workload, feature: int) -> Skew:
    return Skew(
        workload.rows[workload.feature_tables[feature]],
        workload.zipf[feature],
        workload.zipf_offset[feature],
        workload.heavy_hitters[feature],
    )


def draw_indices(workload: Workload, batch: int, feature: int, count: int) -> Iterator[Ints]:
    table = workload.feature_tables[feature]
    sampler = RowSampler(skew_of(workload, feature), workload.seed, table)
    bits = stream(workload.seed, Purpose.INDICES, batch, feature)
    for start in range(0, count, CHUNK):
        yield sampler.draw(bits, min(CHUNK, count - start))


def assemble(
    workload: Workload, batch: int, matrix: Ints, features: Iterable[FeatureInput]
) -> HostBatch:
    features = list(features)
    offsets = np.concatenate([[0], *(feature.lengths for feature in features)], dtype=np.int64)
    np.cumsum(offsets, out=offsets)
    indices = np.empty(offsets[-1], dtype=np.int64)
    filled = 0
    for feature in features:
        for chunk in feature.index_chunks:
            indices[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    return HostBatch(
        matrix,
        offsets,
        indices,
        draw_weights(workload, batch, filled) if workload.weighted else None,
    )


def draw_weights(workload: Workload, batch: int, count: int) -> NDArray[np.float32]:
    bits = stream(workload.seed, Purpose.SAMPLE_WEIGHTS, batch)
    weights = np.empty(count, dtype=np.float32)
    for start in range(0, count, CHUNK):
        weights[start : start + CHUNK] = 0.5 + uniform(bits, min(CHUNK, count - start))
    return weights


def draw_batches(workload: Workload) -> list[HostBatch]:
    return [
        assemble(workload, batch, matrix, draw_features(workload, batch, matrix))
        for batch, matrix in enumerate(draw_matrices(workload))
    ]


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
