"""FBGEMM's dense module, which TorchRec uses for data-parallel tables."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)

from embbench.workload.spec import Workload


class CpuVbeDense(DenseTableBatchedEmbeddingBagsCodegen):  # type: ignore[misc]
    """The CPU kernel ignores a matrix without a word. So this does for it what the fused module
    does on a CPU: it pads each feature with empty bags, and copies the real bags' rows out.
    """

    def forward(self, indices: Any, offsets: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        matrix = kwargs.pop("batch_size_per_feature_per_rank")
        sizes = torch.tensor(matrix).sum(dim=1, keepdim=True)
        bags = torch.arange(int(sizes.max())).minimum(sizes) + sizes.cumsum(0) - sizes
        padded = torch.cat([offsets[bags.view(-1)], offsets[-1:]])
        features = super().forward(indices, padded, *args, **kwargs).split(self.dims, dim=1)
        blocks = [
            [output[start:end].reshape(-1) for start, end in pairwise(accumulate(row, initial=0))]
            for output, row in zip(features, matrix, strict=True)
        ]
        return torch.cat([block for of_rank in zip(*blocks, strict=True) for block in of_rank])


def build_dense_module(workload: Workload, places: dict[int, int], device: torch.device) -> Any:
    """On a GPU it takes the current device, which a worker has set."""
    on_cpu = device.type == "cpu"
    is_padded_here = on_cpu and workload.layout == "vbe"
    module = (CpuVbeDense if is_padded_here else DenseTableBatchedEmbeddingBagsCodegen)(
        [(workload.rows[table], workload.dim[table]) for table in places],
        [places[table] for table in workload.feature_tables],
        SparseType(workload.weights_dtype),
        PoolingMode[workload.pooling.upper()],
        on_cpu,
        SparseType(workload.output_dtype),
    )
    module.dims = workload.feature_dims
    return module
