"""Inputs on which FBGEMM crashes, fails late or is silently wrong, so that they are declined beforehand."""

import numpy as np

from embbench.workload.batches import draw_matrices
from embbench.workload.spec import Workload

CUDA_MAX_DIM = 2048
CUDA_MAX_GRID = 65_535
CPU_MAX_ADAGRAD_DIM = 8192


def training_limit(workload: Workload, device_type: str, phase: str) -> str | None:
    if workload.weights_dtype not in ("fp32", "fp16"):
        return f"FBGEMM's training module stores fp32 or fp16 rows, not {workload.weights_dtype}"
    if odd := [dim for dim in workload.dim if dim % 4]:
        return f"FBGEMM needs every dim to be a multiple of 4, and {odd[0]} is not"
    if workload.weighted and workload.pooling == "mean":
        return "FBGEMM computes a weighted mean wrongly, without an error"
    if phase == "backward" and list(workload.feature_tables) != sorted(workload.feature_tables):
        return "FBGEMM's backward needs --feature-tables in rising order"
    return _cuda_limit(workload) if device_type == "cuda" else _cpu_limit(workload, phase)


def _cpu_limit(workload: Workload, phase: str) -> str | None:
    if workload.index_dtype == "int32":
        return "FBGEMM's CPU VBE path corrupts memory with int32 indices"
    if workload.optimizer == "adam":
        return "FBGEMM has Adam only on CUDA"
    if workload.output_dtype == "bf16":
        return "FBGEMM's training module has bf16 output only on CUDA"
    if phase == "backward" and workload.optimizer == "rowwise-adagrad" and max(workload.dim) > CPU_MAX_ADAGRAD_DIM:
        return f"FBGEMM's CPU rowwise Adagrad crashes on wide rows; the limit here is dim {CPU_MAX_ADAGRAD_DIM:,}"
    return None


def _cuda_limit(workload: Workload) -> str | None:
    if max(workload.dim) > CUDA_MAX_DIM:
        return f"FBGEMM's CUDA kernels take dims up to {CUDA_MAX_DIM:,}, not {max(workload.dim):,}"
    if max(workload.features, workload.ranks) > CUDA_MAX_GRID:
        return f"FBGEMM's CUDA kernels take at most {CUDA_MAX_GRID:,} features and as many ranks"
    # A bag's feature and sample number share 32 bits.
    max_bags = 2 ** (32 - workload.features.bit_length()) - 1
    for matrix in draw_matrices(workload):
        bags = matrix.sum(axis=1)
        if bags.max() > max_bags:
            return (
                f"with {workload.features:,} features FBGEMM's CUDA kernels take at most {max_bags:,} bags "
                f"in one feature, not {bags.max():,}"
            )
        if bags.sum() < workload.features:
            return (
                f"with fewer bags ({bags.sum()}) than features ({workload.features}) FBGEMM's CUDA forward "
                "returns uninitialised output"
            )
        if bags @ np.array(workload.bag_size) >= 2**31:
            return f"FBGEMM's CUDA kernels take fewer than {2**31:,} indices in a batch"
    return None
