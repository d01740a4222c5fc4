"""Inputs on which FBGEMM crashes, fails late or is silently wrong, so that they are declined
beforehand. Each function gives every reason that applies, and the first is shown.
"""

from collections.abc import Iterator
from itertools import pairwise

from embbench.workload.byte_counts import Footprint, row_bytes
from embbench.workload.inputs import batch_counts
from embbench.workload.spec import DTYPE_BITS, Workload

CUDA_MAX_DIM = 2048
CUDA_MAX_GRID = 65_535
CPU_MAX_ADAGRAD_DIM = 8192
_NBIT_CUDA_MAX_ROW_BYTES = {
    "int2": 1024,
    "int4": 2048,
    "int8": 4096,
    "fp8": 4096,
    "fp16": 8192,
    "fp32": 8192,
}


def training_limits(workload: Workload, device_type: str, phase: str) -> Iterator[str]:
    if workload.pooling == "none" and workload.layout == "vbe":
        yield "FBGEMM's VBE needs pooling; use --layout padded"
    if workload.optimizer == "adagrad" and workload.layout == "vbe":  # FBGEMM refuses even forward
        yield "FBGEMM's VBE has no element-wise Adagrad; use --layout padded"
    if odd := [dim for dim in workload.dim if dim % 4]:
        yield f"FBGEMM needs every dim to be a multiple of 4, and {odd[0]} is not"
    if workload.weighted and workload.pooling == "mean":
        yield "FBGEMM computes a weighted mean wrongly, without an error"
    for features in workload.features_by_table() if phase == "backward" else ():
        for earlier, later in pairwise(features):
            if later != earlier + 1:
                yield (
                    "FBGEMM's backward needs a table's features side by side; list "
                    f"{workload.feature_name(later)} right after {workload.feature_name(earlier)}"
                )
    if phase == "backward" and workload.index_dtype == "int32" and sum(workload.rows) >= 2**31:
        yield (
            f"with int32 indices FBGEMM's backward takes fewer than {2**31:,} rows in all tables "
            "together; use --index-dtype int64"
        )
    yield from _cuda_limit(workload) if device_type == "cuda" else _cpu_limit(workload, phase)


def _cpu_limit(workload: Workload, phase: str) -> Iterator[str]:
    if workload.dense and (workload.pooling == "none" or workload.output_dtype != "fp32"):
        yield "FBGEMM's dense module always pools to fp32 on a CPU; --no-dense times the fused one"
    if workload.index_dtype == "int32" and workload.layout == "vbe":
        yield "FBGEMM's CPU VBE path corrupts memory with int32 indices; use --index-dtype int64"
    if workload.optimizer == "adam":
        yield "FBGEMM has Adam only on CUDA; --optimizer sets another"
    if workload.output_dtype == "bf16":
        yield "FBGEMM's training module has bf16 output only on CUDA; use --output-dtype fp16"
    if phase != "backward":
        return
    is_fp32 = workload.weights_dtype == workload.output_dtype == "fp32"
    has_unshared_table = 1 in map(len, workload.features_by_table())
    if workload.weight_decay and is_fp32 and has_unshared_table and workload.pooling != "none":
        yield (
            "FBGEMM's CPU kernel ignores weight decay where rows and output are fp32 and a table "
            "has one feature; use --weight-decay 0"
        )
    if workload.optimizer == "rowwise-adagrad" and max(workload.dim) > CPU_MAX_ADAGRAD_DIM:
        yield (
            "FBGEMM's CPU rowwise Adagrad crashes on wide rows; "
            f"the limit here is dim {CPU_MAX_ADAGRAD_DIM:,}"
        )


def _cuda_limit(workload: Workload) -> Iterator[str]:
    if max(workload.dim) > CUDA_MAX_DIM:
        yield f"FBGEMM's CUDA kernels take dims up to {CUDA_MAX_DIM:,}, not {max(workload.dim):,}"
    if max(workload.features, workload.ranks) > CUDA_MAX_GRID:
        yield f"FBGEMM's CUDA kernels take at most {CUDA_MAX_GRID:,} features and as many ranks"
    # FBGEMM packs a bag's feature and its sample number into 32 bits.
    max_bags = 2 ** (32 - workload.features.bit_length()) - 1
    for bags, lookups in batch_counts(workload):
        if bags.max() > max_bags:
            yield (
                f"with {workload.features:,} features FBGEMM's CUDA kernels take at most "
                f"{max_bags:,} bags "
                f"in one feature, not {bags.max():,}"
            )
        if workload.layout == "vbe" and bags.sum() < workload.features:
            yield (
                f"with fewer bags ({bags.sum()}) than features ({workload.features}) FBGEMM's "
                "CUDA forward "
                "returns uninitialised output"
            )
        if lookups.sum(dtype=float) >= 2**31:
            yield f"FBGEMM's CUDA kernels take fewer than {2**31:,} indices in a batch"


def inference_limits(workload: Workload, device_type: str) -> Iterator[str]:
    if workload.layout == "vbe":
        yield "FBGEMM's inference module has no VBE; use --layout padded"
    if workload.bounds_check_mode.startswith("v2-"):
        mode = workload.bounds_check_mode.removeprefix("v2-")
        yield f"FBGEMM's inference module takes no v2 mode; use --bounds-check-mode {mode}"
    per_byte = max(1, 8 // DTYPE_BITS[workload.weights_dtype])
    if odd := [dim for dim in workload.dim if dim % per_byte]:
        yield (
            f"{workload.weights_dtype} rows need every dim to be a multiple of {per_byte}, "
            f"and {odd[0]} is not"
        )
    if device_type != "cuda":
        return
    widest = row_bytes(workload, max(workload.dim))
    if widest > (limit := _NBIT_CUDA_MAX_ROW_BYTES[workload.weights_dtype]):
        yield (
            f"FBGEMM's CUDA inference kernels take {workload.weights_dtype} rows up to {limit:,} "
            f"bytes, not {widest:,}"
        )
    if max(Footprint(workload).output_elements) >= 2**31:
        yield f"FBGEMM's CUDA inference output holds fewer than {2**31:,} elements"
