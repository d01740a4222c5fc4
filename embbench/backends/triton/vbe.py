"""embbench's own fused VBE lookup.

The host's work is per cell of the matrix, and it never waits for the device.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from embbench.backends.protocol import EPSILON, LEARNING_RATE, Backend, Batch, Region, upload
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.backends.triton.kernels import (
    find_runs,
    pool,
    sum_blocks,
    sum_chunks,
    transpose,
    update_long,
    update_short,
)
from embbench.lists import grouped
from embbench.workload.batches import starts_of
from embbench.workload.draws import Ints
from embbench.workload.layout import block_starts
from embbench.workload.spec import Workload

_MAX_BACKWARD_DIM = 4096  # rowwise Adagrad needs a whole row in one program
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
        members = grouped(range(len(shapes)), shapes.__getitem__)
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


# The interpreter pays for each program and each turn of a loop, not for their size.
_INTERPRETER_TILING = Tiling(elements=2**14, in_flight=16, long_run=128, chunk=512)


@dataclass(frozen=True)
class _WidthClass:
    """The tables whose dims round up to one power of two."""

    columns: int
    first_width: int  # its rows in the kernels' table of widths
    end_width: int
    features: list[int]
    rows: int


@dataclass(frozen=True)
class _Runs:
    """The lookups, sorted by row. `kernels.py` says what each of these holds."""

    keys: torch.Tensor
    sources: torch.Tensor
    factors: torch.Tensor | None
    numbers: torch.Tensor
    starts: torch.Tensor
    long: torch.Tensor


def _integer_for(count: int) -> torch.dtype:
    return torch.int32 if count < 2**31 else torch.int64


class TritonVbe(Backend):
    needs_gpu = True
    poolings = ("sum", "mean")
    optimizers = ("sgd", "rowwise-adagrad", "adagrad")
    honours = ("bounds_check_mode",)  # no mode adds a pass here
    simulated = os.environ.get("TRITON_INTERPRET") == "1"
    tiling = _INTERPRETER_TILING if simulated else Tiling()

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        if device.type == "cpu" and not cls.simulated:
            return "Triton needs a GPU; with TRITON_INTERPRET=1 its values can be checked on a CPU"
        if phase == "backward" and max(workload.dim) > _MAX_BACKWARD_DIM:
            return (
                f"the Triton backward kernel takes dims up to {_MAX_BACKWARD_DIM:,}, "
                f"not {max(workload.dim):,}"
            )
        return None

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._align = math.gcd(8, *workload.dim)
        self._dims = np.array(workload.feature_dims) // self._align
        self._row_stride = int(self._dims.sum()) if workload.layout == "padded" else 0
        self._rows = sum(workload.rows)
        self._load(tables)
        pooling = map(self.tiling.pooling, workload.feature_dims, workload.bag_size)
        self._pooling = FeatureClasses(list(pooling), self.tiling)
        transposing = map(self.tiling.transposing, workload.bag_size)
        self._transposing = FeatureClasses(list(transposing), self.tiling)

    def _load(self, tables: Tables) -> None:
        """Tables lie in order of dim, so that a key alone says where its row is and how wide."""
        workload = self.workload
        sizes = [rows * dim for rows, dim in zip(workload.rows, workload.dim, strict=True)]
        self._weights = self._empty(sum(sizes), TORCH_DTYPES[workload.weights_dtype])
        self._tables: dict[int, torch.Tensor] = {}
        described: dict[int, tuple[int, int, int]] = {}
        by_dim: dict[int, tuple[int, int, int]] = {}
        position = first_key = 0
        for table in sorted(range(workload.tables), key=workload.dim.__getitem__):
            dim = workload.dim[table]
            self._tables[table] = self._weights[position : position + sizes[table]].view(-1, dim)
            tables.fill(table, self._tables[table])
            described[table] = (position // self._align, dim // self._align, first_key)
            by_dim.setdefault(dim, described[table])
            position += sizes[table]
            first_key += workload.rows[table]
        features = [described[table] for table in workload.feature_tables]
        self._features = torch.tensor(features, dtype=torch.int64, device=self.device)
        self._widths = torch.tensor(list(by_dim.values()), dtype=torch.int64, device=self.device)

    def _empty(self, size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, num_warps=warps_for(constants.get("COLUMNS", 1)))

    def _cells(
        self, batch: Batch, classes: FeatureClasses
    ) -> tuple[torch.Tensor, list[Launch], int]:
        """The kernels' table of cells, the launches that share it, and the output's elements."""
        matrix = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
        if self._row_stride:
            output_starts = starts_of(self._dims)[:-1, None]
        else:
            output_starts = block_starts(matrix, self._dims)
        cells, launches = classes.plan(matrix, output_starts)
        elements = int(matrix.sum(axis=1) @ self._dims) * self._align
        return upload(cells, self.device), launches, elements

    def _bag_arguments(self, batch: Batch, cells: torch.Tensor, launch: Launch) -> tuple[Any, ...]:
        inputs = (batch.indices, batch.offsets, batch.per_sample_weights)
        share = (cells, launch.first_cell, launch.end_cell, launch.tiles)
        return (self._features, *inputs, self._row_stride, *share)

    def forward(self, batch: Batch) -> torch.Tensor:
        cells, launches, elements = self._cells(batch, self._pooling)
        output = self._empty(elements, TORCH_DTYPES[self.workload.output_dtype])
        for launch in launches:
            self.launch(
                pool,
                (launch.programs, launch.shape.column_parts),
                self._weights,
                output,
                *self._bag_arguments(batch, cells, launch),
                MEAN=self.workload.pooling == "mean",
                ALIGN=self._align,
                BAGS=launch.shape.bags,
                IN_FLIGHT=launch.shape.in_flight,
                COLUMNS=launch.shape.columns,
            )
        return output.view(-1, self._row_stride * self._align) if self._row_stride else output

    def start_training(self) -> None:
        self._row_squares = self._element_squares = None
        if self.workload.optimizer == "rowwise-adagrad":
            self._row_squares = torch.zeros(self._rows, device=self.device)
        if self.workload.optimizer == "adagrad":
            self._element_squares = torch.zeros(len(self._weights), device=self.device)
        self._width_classes = _width_classes(self.workload)

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        if not len(batch.indices):
            return
        runs = self._runs(batch)
        starts = batch.offset_per_feature
        first = 0
        for width in self._width_classes:
            lookups = sum(starts[feature + 1] - starts[feature] for feature in width.features)
            if lookups:
                self._update(gradient, runs, width, first, lookups)
            first += lookups

    def _transposed(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Each lookup's key, source and factor."""
        cells, launches, elements = self._cells(batch, self._transposing)
        lookups = len(batch.indices)
        keys = self._empty(lookups, _integer_for(self._rows))  # int32 halves a radix sort's passes
        sources = self._empty(lookups, _integer_for(elements // self._align))
        mean_factors = self._empty(lookups) if self.workload.pooling == "mean" else None
        for launch in launches:
            self.launch(
                transpose,
                (launch.programs,),
                *(keys, sources, mean_factors),
                *self._bag_arguments(batch, cells, launch),
                BAGS=launch.shape.bags,
                IN_FLIGHT=launch.shape.in_flight,
            )
        return keys, sources, batch.per_sample_weights if mean_factors is None else mean_factors

    def _runs(self, batch: Batch) -> _Runs:
        keys, sources, factors = self._transposed(batch)
        keys, order = keys.sort()
        lookups = len(keys)
        integer = _integer_for(lookups + self.tiling.long_run)
        numbers = torch.zeros(lookups, dtype=integer, device=self.device)
        torch.cumsum(keys[1:] != keys[:-1], 0, dtype=integer, out=numbers[1:])
        runs = _Runs(
            keys,
            torch.empty_like(sources),
            None if factors is None else torch.empty_like(factors),
            numbers,
            self._empty(min(lookups, self._rows) + 1, integer),
            torch.zeros(lookups // self.tiling.long_run + 1, dtype=integer, device=self.device),
        )
        self.launch(
            find_runs,
            (cdiv(lookups, self.tiling.lookups),),
            *(numbers, order, sources, factors),
            *(runs.sources, runs.factors, runs.starts, runs.long, lookups),
            LONG_RUN=self.tiling.long_run,
            LOOKUPS=self.tiling.lookups,
        )
        return runs

    def _update(
        self, gradient: torch.Tensor, runs: _Runs, width: _WidthClass, first: int, lookups: int
    ) -> None:
        """Steps the rows of one class, whose sorted lookups start at `first`."""
        tiling, columns = self.tiling, width.columns
        rows = max(1, min(tiling.elements // columns, tiling.lookups))
        state = (self._row_squares, self._element_squares)
        step = (self._weights, *state, LEARNING_RATE, EPSILON, runs.starts)
        terms = (gradient, runs.keys, runs.sources, runs.factors)
        share = (self._widths, width.first_width, width.end_width, first, lookups)
        self.launch(
            update_short,
            (min(cdiv(min(lookups, width.rows), rows), tiling.programs),),
            *(*step, runs.numbers, *terms, *share),
            ALIGN=self._align,
            LONG_RUN=tiling.long_run,
            ROWS=rows,
            COLUMNS=columns,
        )
        if lookups < tiling.long_run:
            return

        shape = {"CHUNK": tiling.chunk, "IN_FLIGHT": min(rows, tiling.chunk), "COLUMNS": columns}
        chunks = lookups // tiling.chunk
        blocks = chunks // tiling.chunk
        chunk_sums = self._empty(max(1, chunks) * columns)
        block_sums = self._empty(max(1, blocks) * columns)
        if chunks:
            grid = (min(chunks, tiling.programs),)
            self.launch(sum_chunks, grid, chunk_sums, *terms, *share, ALIGN=self._align, **shape)
        if blocks:
            self.launch(sum_blocks, (blocks,), block_sums, chunk_sums, runs.keys, first, **shape)
        self.launch(
            update_long,
            (min(lookups // tiling.long_run, width.rows, tiling.programs),),
            *(*step, runs.long, chunk_sums, block_sums, *terms, *share),
            ALIGN=self._align,
            **shape,
        )

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        return self._tables[table].index_select(0, rows)

    def regions(self) -> list[Region]:
        return [(self, "_cells", "metadata"), (self, "_runs", "metadata")]


def _width_classes(workload: Workload) -> list[_WidthClass]:
    classes, first = [], 0
    for columns, group in groupby(sorted(set(workload.dim)), next_power_of_2):
        dims = set(group)
        features = [feature for feature, dim in enumerate(workload.feature_dims) if dim in dims]
        rows = sum(workload.rows[table] for table, dim in enumerate(workload.dim) if dim in dims)
        classes.append(_WidthClass(columns, first, first + len(dims), features, rows))
        first += len(dims)
    return classes
