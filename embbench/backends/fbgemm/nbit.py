"""FBGEMM's inference module, with float or quantised rows. It has no VBE and no backward pass."""

import math
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

from embbench.backends.fbgemm.limits import inference_limits
from embbench.backends.fbgemm.training import BOUNDS_CHECK, build_limit, common_arguments, location
from embbench.backends.protocol import Backend, Batch
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.workload.byte_counts import row_bytes
from embbench.workload.spec import Workload

_PIECE_ELEMENTS = 2**20
_CUDA_ROW_ALIGNMENT = 16  # its kernels load that many bytes at once


def _row_alignment(workload: Workload, device: torch.device) -> int:
    return math.lcm(workload.row_alignment, 1 if device.type == "cpu" else _CUDA_ROW_ALIGNMENT)


def build_module(workload: Workload, device: torch.device) -> Any:
    dtype = SparseType(workload.weights_dtype)
    place = location(workload, device)
    shapes = zip(workload.rows, workload.dim, strict=True)
    return IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, dim, dtype, place) for rows, dim in shapes],
        feature_table_map=list(workload.feature_tables),
        row_alignment=_row_alignment(workload, device),
        indices_dtype=TORCH_DTYPES[workload.index_dtype],
        **common_arguments(workload, device),
    )


class FbgemmNbit(Backend):
    weights_dtypes = ("fp32", "fp16", "fp8", "int8", "int4", "int2")
    placements = ("device", "uvm", "uvm-cached")
    honours = ("bounds_check_mode",)

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        return build_limit(device) or next(inference_limits(workload, device.type), None)

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        """The padding of its rows."""
        alignment = _row_alignment(workload, device)
        shapes = zip(workload.rows, workload.dim, strict=True)
        return sum(rows * (-row_bytes(workload, dim) % alignment) for rows, dim in shapes)

    @classmethod
    def extra_work(cls, workload: Workload, device: torch.device, phase: str) -> dict[str, str]:
        # This module does not read FBGEMM's variable for the mode.
        return {} if workload.bounds_check_mode == "none" else BOUNDS_CHECK

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._module = build_module(workload, device)
        self._module.initialize_weights()
        # The rows are copied in pieces into the views that assign_embedding_weights would fill, so
        # that no table is in memory twice.
        for table, views in enumerate(self._module.split_embedding_weights()):
            rows, piece = workload.rows[table], max(1, _PIECE_ELEMENTS // workload.dim[table])
            for start in range(0, rows, piece):
                packed = tables.packed(table, start, min(start + piece, rows))
                for view, content in zip(views, packed, strict=True):
                    if content is not None:
                        view[start : start + piece].copy_(content)

    def forward(self, batch: Batch) -> torch.Tensor:
        output: torch.Tensor = self._module(batch.indices, batch.offsets, batch.per_sample_weights)
        return output
