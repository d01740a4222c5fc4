"""embbench's own fused VBE lookup.

The host's work is per cell of the matrix, and it never waits for the device.
"""

import math
import os
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from embbench.backends.protocol import EPSILON, LEARNING_RATE, Backend, Batch, Region
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.backends.triton.bag_kernels import pool, transpose
from embbench.backends.triton.memory import backward_scratch_bytes
from embbench.backends.triton.sum_kernels import find_runs, sum_blocks, sum_chunks
from embbench.backends.triton.tiles import FeatureClasses, Launch, Tiling, warps_for
from embbench.backends.triton.update_kernels import update_long, update_short
from embbench.backends.triton.upload import Uploader
from embbench.workload.batches import starts_of
from embbench.workload.footprint import footprint
from embbench.workload.layout import block_starts
from embbench.workload.spec import Workload

_MAX_BACKWARD_DIM = 4096  # rowwise Adagrad needs a whole row in one program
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
    """The lookups, sorted by row. `sum_kernels.py` says what each of these holds."""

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

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        return backward_scratch_bytes(workload, footprint(workload)) if trains else 0

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._align = math.gcd(8, *workload.dim)
        self._dims = np.array(workload.feature_dims) // self._align
        self._row_stride = int(self._dims.sum()) if workload.layout == "padded" else 0
        self._rows = sum(workload.rows)
        self._load(tables)
        self._uploader = Uploader(device)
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
        return self._uploader.upload(cells), launches, elements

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
