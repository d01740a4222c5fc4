"""Where each bag's result lies in a kernel's output.

Inputs run feature, rank, sample. VBE output is flat and runs rank, feature, sample, dim, so that an all-to-all can
send each rank one contiguous block.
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


class OutputLayout:
    def __init__(self, workload: Workload, batch: HostBatch) -> None:
        self._matrix = batch.matrix
        self._dims = np.array(workload.feature_dims)
        self._blocks = block_starts(batch.matrix, self._dims)
        self.shape: tuple[int, ...] = (int(batch.matrix.sum(axis=1) @ self._dims),)

    def row_starts(self, feature: int) -> Ints:
        """The first element, in the flattened output, of each of a feature's bags."""
        bags, dim = self._matrix[feature], self._dims[feature]
        first_bags = starts_of(bags)
        starts: Ints = np.repeat(self._blocks[feature] - first_bags[:-1] * dim, bags) + np.arange(first_bags[-1]) * dim
        return starts
