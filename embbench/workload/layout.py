"""Where each bag's result lies in a kernel's output.

Inputs run feature, rank, sample. VBE output is flat and runs rank, feature, sample, dim, so that an
all-to-all can send each rank one contiguous block. Padded output is [batch, sum of dims]. Unpooled
output is [indices, dim], in input order.
"""

from collections.abc import Sequence

import numpy as np

from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload


def block_starts(matrix: Ints, feature_dims: Sequence[int] | Ints) -> Ints:
    """The first output element of every (feature, rank) block, shaped like the matrix."""
    rank_major = (matrix * np.asarray(feature_dims)[:, None]).T
    return starts_of(rank_major.ravel())[:-1].reshape(rank_major.shape).T


def laid_out(workload: Workload, batch: HostBatch) -> HostBatch:
    """The batch as the kernel gets it.

    Padding gives every feature the largest one's bags, as one rank.
    """
    if workload.layout == "vbe":
        return batch
    bags = batch.matrix.sum(axis=1)
    lengths = np.zeros((len(bags), bags.max()), dtype=np.int64)
    lengths[np.arange(bags.max()) < bags[:, None]] = np.diff(batch.offsets)
    return HostBatch(
        np.full((len(bags), 1), bags.max()),
        starts_of(lengths.ravel()),
        batch.indices,
        batch.weights,
    )


class OutputLayout:
    """For a batch that is already laid out.

    `blocks` are each block's number of rows, shift, stride and dim, in input order. Counting the
    rows of all features, row r starts at `r * stride + shift`.
    """

    def __init__(self, workload: Workload, batch: HostBatch) -> None:
        strides = dims = np.array(workload.feature_dims)
        counts = batch.matrix
        self.shape: tuple[int, ...]
        if workload.pooling == "none":
            counts = np.diff(batch.index_starts)[:, None]
            starts = batch.index_starts[:-1] * dims[0]
            self.shape = (len(batch.indices), int(dims[0]))
        elif workload.layout == "padded":
            starts, strides = starts_of(dims)[:-1], np.full_like(dims, dims.sum())
            self.shape = (int(counts[0, 0]), int(dims.sum()))
        else:
            starts = block_starts(counts, dims).ravel()
            self.shape = (int(counts.sum(axis=1) @ dims),)
        strides, dims = np.repeat([strides, dims], counts.shape[1], axis=1)
        counts = counts.flatten()
        self.blocks = counts, starts - starts_of(counts)[:-1] * strides, strides, dims
