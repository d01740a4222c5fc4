"""How the Triton backend divides bags among launches and programs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from triton import next_power_of_2

from embbench.workload.batches import starts_of
from embbench.workload.draws import Ints

_MAX_WARP_COLUMNS = 1024


def warps_for(columns: int) -> int:
    """One, unless backward holds a row too wide for one warp's registers."""
    return math.ceil(columns / _MAX_WARP_COLUMNS)


@dataclass(frozen=True)
class TileShape:
    """What a program holds at once: so many lookups of so many bags, from rows of this width."""

    bags: int
    in_flight: int
    columns: int = 1
    column_parts: int = 1  # programs that share a wide row


@dataclass(frozen=True)
class Tiling:
    """Every size that can be tuned. All but `tiles` and `programs` are powers of two."""

    elements: int = 512  # how many a warp loads at once, which is 16 for each thread
    in_flight: int = 4  # the most rows of one bag in such a load
    columns: int = 128  # the most columns of one row in such a load, in forward
    tiles: int = 4  # the most tiles that a program takes after one search for its cell
    programs: int = 8192  # enough to fill a GPU: about twice what 132 SMs hold, at 32 each
    long_run: int = 32  # a row with this many lookups gets a program to itself
    chunk: int = 64  # lookups in a partial sum, and partial sums in one of the second level

    @property
    def lookups(self) -> int:
        """How many values a warp of a metadata kernel takes at once."""
        return self.elements // 4

    def pooling(self, dim: int, bag_size: float) -> TileShape:
        width = next_power_of_2(dim)
        columns = min(width, self.columns)
        rows = max(1, self.elements // columns)
        in_flight = min(self.in_flight, rows, next_power_of_2(max(1, math.ceil(bag_size))))
        # A bag costs registers however narrow its rows are.
        bags = min(rows, self.lookups) // in_flight
        return TileShape(max(1, bags), in_flight, columns, width // columns)

    def transposing(self, bag_size: float) -> TileShape:
        in_flight = 1 if bag_size <= 2 else 16
        return TileShape(max(1, self.lookups // in_flight), in_flight)


@dataclass(frozen=True)
class Launch:
    shape: TileShape
    programs: int
    first_cell: int
    end_cell: int
    tiles: int


class FeatureClasses:
    """Features grouped by the shape of their tiles. Each class is one launch."""

    def __init__(self, shapes: Sequence[TileShape], tiling: Tiling) -> None:
        members: dict[TileShape, list[int]] = {}
        for feature, shape in enumerate(shapes):
            members.setdefault(shape, []).append(feature)
        self._tiling = tiling
        self._shapes = list(members)
        self._order = np.concatenate(list(members.values()))
        self._sizes = np.array([len(features) for features in members.values()])
        self._starts = starts_of(self._sizes)
        self._tile_bags = np.array([shape.bags for shape in members])

    def plan(self, matrix: Ints, output_starts: Ints) -> tuple[Ints, list[Launch]]:
        """The kernels' table of cells, class by class, and a launch for each class with bags."""
        bags = matrix[self._order]
        class_tiles = np.add.reduceat(bags.sum(axis=1), self._starts[:-1]) // self._tile_bags
        # A program takes several tiles only when there are programs to spare.
        tiles = np.maximum(1, np.minimum(class_tiles // self._tiling.programs, self._tiling.tiles))
        program_bags = np.repeat(tiles * self._tile_bags, self._sizes)[:, None]
        first_programs = starts_of(-(-bags // program_bags).ravel())

        cells = np.empty((*matrix.shape, 5), dtype=np.int64)
        cells[..., 0] = first_programs[:-1].reshape(matrix.shape)
        cells[..., 1] = starts_of(matrix.ravel())[:-1].reshape(matrix.shape)[self._order]
        cells[..., 2] = bags
        cells[..., 3] = output_starts[self._order]
        cells[..., 4] = self._order[:, None]

        launches = []
        bounds = pairwise((self._starts * matrix.shape[1]).tolist())
        for shape, (first, end), count in zip(self._shapes, bounds, tiles.tolist(), strict=True):
            if programs := int(first_programs[end] - first_programs[first]):
                launches.append(Launch(shape, programs, first, end, count))
        return cells.ravel(), launches
