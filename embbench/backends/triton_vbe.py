"""embbench's own fused VBE lookup.

The host's work is per cell of the matrix, and it never waits for the device.
"""

import math
import os
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from embbench.backends import triton_kernels as kernels
from embbench.backends.protocol import EPSILON, LEARNING_RATE, Backend, Batch, Region
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.workload.batches import starts_of
from embbench.workload.layout import block_starts
from embbench.workload.spec import Workload

GPU_TILE = 2048  # elements that a program of four warps loads at once: 16 a thread
_MAX_COLUMNS = 128
_MAX_BAGS = 256
_MAX_BACKWARD_DIM = 4096  # rowwise Adagrad needs a whole row in one program
_CHUNK = 64


class TritonVbe(Backend):
    simulated = os.environ.get("TRITON_INTERPRET") == "1"
    tile = (
        2**16 if simulated else GPU_TILE
    )  # the interpreter pays for each program, not for its size

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        if device.type == "cpu" and not cls.simulated:
            return "Triton needs a GPU; with TRITON_INTERPRET=1 its values can be checked on a CPU"
        if workload.pooling == "none":
            return "the Triton kernels pool by sum or mean"
        if phase == "backward" and workload.optimizer == "adam":
            return "the Triton kernels fuse SGD and rowwise Adagrad, not Adam"
        if phase == "backward" and workload.optimizer == "adagrad":
            return "the Triton kernels fuse SGD and rowwise Adagrad, not element-wise Adagrad"
        if phase == "backward" and max(workload.dim) > _MAX_BACKWARD_DIM:
            return (
                f"the Triton backward kernel takes dims up to {_MAX_BACKWARD_DIM:,}, "
                f"not {max(workload.dim):,}"
            )
        return None

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        sizes = [rows * dim for rows, dim in zip(workload.rows, workload.dim, strict=True)]
        self._weights = torch.empty(
            sum(sizes), dtype=TORCH_DTYPES[workload.weights_dtype], device=device
        )
        self._tables: list[torch.Tensor] = [
            part.view(-1, dim)
            for part, dim in zip(self._weights.split(sizes), workload.dim, strict=True)
        ]
        for table, weights in enumerate(self._tables):
            tables.fill(table, weights)
        self._align = align = math.gcd(8, *workload.dim)
        positions, first_rows = (
            list(accumulate(sizes, initial=0)),
            list(accumulate(workload.rows, initial=0)),
        )
        described = [
            (positions[t] // align, workload.dim[t] // align, first_rows[t])
            for t in workload.feature_tables
        ]
        self._features = torch.tensor(described, dtype=torch.int64, device=device)
        self._dims = np.array(workload.feature_dims) // align
        self._row_stride = int(self._dims.sum()) if workload.layout == "padded" else 0
        self._pooling = {"MEAN": workload.pooling == "mean", "WEIGHTED": workload.weighted}
        self._row_columns = next_power_of_2(max(workload.dim))
        self._columns = min(self._row_columns, _MAX_COLUMNS)
        self._in_flight = min(4, next_power_of_2(max(1, math.ceil(max(workload.bag_size)))))
        self._bags = min(_MAX_BAGS, self.tile // (self._columns * self._in_flight))

    def _cells(self, batch: Batch) -> tuple[torch.Tensor, tuple[int, int, int], int, int]:
        """The kernels' table of cells, the sizes that go with it, the number of tiles and the
        output's elements.
        """
        matrix = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
        bags = matrix.ravel()
        outputs = (
            starts_of(self._dims)[:-1]
            if self._row_stride
            else block_starts(matrix, self._dims).ravel()
        )
        table = np.stack(
            [starts_of(-(-bags // self._bags)), starts_of(bags), np.append(outputs, 0)]
        )
        cells = torch.from_numpy(table)
        if self.device.type == "cuda":  # a copy from pageable memory may wait for the stream
            cells = cells.pin_memory()
        sizes = (len(bags), matrix.shape[1], self._row_stride)
        elements = int(matrix.sum(axis=1) @ self._dims) * self._align
        return cells.to(self.device, non_blocking=True), sizes, int(table[0, -1]), elements

    def forward(self, batch: Batch) -> torch.Tensor:
        cells, sizes, tiles, elements = self._cells(batch)
        output = torch.empty(
            elements, dtype=TORCH_DTYPES[self.workload.output_dtype], device=self.device
        )
        kernels.pool[tiles, cdiv(max(self.workload.dim), self._columns)](
            *(
                self._weights,
                self._features,
                cells,
                batch.indices,
                batch.offsets,
                batch.per_sample_weights,
                output,
            ),
            *sizes,
            **self._pooling,
            ALIGN=self._align,
            BAGS=self._bags,
            IN_FLIGHT=self._in_flight,
            COLUMNS=self._columns,
        )
        return output.view(-1, self._row_stride * self._align) if self._row_stride else output

    def start_training(self) -> None:
        self._is_adagrad = self.workload.optimizer == "rowwise-adagrad"
        self._squares = torch.zeros(
            sum(self.workload.rows) if self._is_adagrad else 1, device=self.device
        )

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        if not (lookups := len(batch.indices)):
            return
        keys, *about = self._transposed(batch)
        keys, order = keys.sort()
        sorted_lookups = (gradient, self._features, keys, order, *about)
        shape: dict[str, Any] = {
            "ALIGN": self._align,
            "CHUNK": _CHUNK,
            "COLUMNS": self._row_columns,
        }
        rows_at_once = max(1, self.tile // self._row_columns)
        partials = torch.empty(max(1, lookups // _CHUNK), self._row_columns, device=self.device)
        if lookups >= _CHUNK:
            kernels.sum_chunks[(lookups // _CHUNK,)](
                *sorted_lookups, partials, **shape, IN_FLIGHT=min(rows_at_once, _CHUNK)
            )
        # Only the device knows how many distinct rows there are, so the grid is sized for the most
        # there can be.
        runs = min(lookups, sum(self.workload.rows))
        run_numbers = (keys != keys.roll(1)).cumsum(0)
        run_starts = torch.searchsorted(
            run_numbers - run_numbers[:1], torch.arange(runs + 1, device=self.device)
        )
        in_flight = min(4, rows_at_once)
        rows = rows_at_once // in_flight
        kernels.update[(cdiv(runs, rows),)](
            *(
                self._weights,
                self._squares,
                *sorted_lookups,
                partials,
                run_starts,
                runs,
                LEARNING_RATE,
                EPSILON,
            ),
            **shape,
            ADAGRAD=self._is_adagrad,
            ROWS=rows,
            IN_FLIGHT=in_flight,
        )

    def _transposed(self, batch: Batch) -> list[torch.Tensor]:
        cells, sizes, tiles, _ = self._cells(batch)
        key_dtype = (
            torch.int32 if sum(self.workload.rows) < 2**31 else torch.int64
        )  # half the passes of a radix sort
        dtypes = (key_dtype, torch.int64, torch.float32, torch.int32)
        outputs = [
            torch.empty(len(batch.indices), dtype=dtype, device=self.device) for dtype in dtypes
        ]
        kernels.transpose[(tiles,)](
            *(
                self._features,
                cells,
                batch.indices,
                batch.offsets,
                batch.per_sample_weights,
                *outputs,
                *sizes,
            ),
            **self._pooling,
            BAGS=self._bags,
            IN_FLIGHT=1 if self._in_flight == 1 else 16,
        )
        return outputs

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        return self._tables[table].index_select(0, rows)

    def regions(self) -> list[Region]:
        return [(self, "_cells", "metadata"), (self, "_transposed", "metadata")]
