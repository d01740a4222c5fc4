"""One unverified process of FBGEMM's own VBE benchmark functions, as the yardstick for speed.py."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.tbe.bench import benchmark_vbe
from fbgemm_gpu.tbe.utils import generate_requests

BATCH_SIZES = [512, 128, 1024, 256, 64, 768, 32, 384]
ROWS, DIM, BAG, ZIPF, ITERATIONS = 200_000, 64, 20, 1.15, 100


def main() -> None:
    tables = [(ROWS, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)] * len(BATCH_SIZES)
    module = SplitTableBatchedEmbeddingBagsCodegen(
        tables, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD
    )
    per_table = [
        generate_requests(ITERATIONS, size, 1, BAG, ROWS, alpha=ZIPF, use_cpu=True)
        for size in BATCH_SIZES
    ]
    offsets = torch.arange(sum(BATCH_SIZES) + 1) * BAG
    requests = [
        (torch.cat([r.indices for r in of_a_batch]).long(), offsets, None)
        for of_a_batch in zip(*per_table, strict=True)
    ]
    matrix = [[size] for size in BATCH_SIZES]
    print(
        benchmark_vbe(
            requests, lambda *inputs: module(*inputs, batch_size_per_feature_per_rank=matrix)
        )
    )


if __name__ == "__main__":
    main()
