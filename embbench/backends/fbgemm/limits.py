"""Inputs on which FBGEMM crashes, fails late or is silently wrong, so that they are declined
beforehand.
"""

from itertools import pairwise

from embbench.workload.footprint import Footprint
from embbench.workload.inputs import batch_counts
from embbench.workload.spec import DTYPE_BITS, Workload
from embbench.workload.traffic import row_bytes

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


def training_limit(workload: Workload, device_type: str, phase: str) -> str | None:
    if workload.pooling == "none" and workload.layout == "vbe":
        return "FBGEMM's VBE needs pooling; use --layout padded"
    if workload.optimizer == "adagrad" and workload.layout == "vbe":  # FBGEMM refuses even forward
        return "FBGEMM's VBE has no element-wise Adagrad; use --layout padded"
    if odd := [dim for dim in workload.dim if dim % 4]:
        return f"FBGEMM needs every dim to be a multiple of 4, and {odd[0]} is not"
    if workload.weighted and workload.pooling == "mean":
        return "FBGEMM computes a weighted mean wrongly, without an error"
    if phase == "backward" and (reason := _separated_features(workload)):
        return reason
    if phase == "backward" and workload.index_dtype == "int32" and sum(workload.rows) >= 2**31:
        return (
            f"with int32 indices FBGEMM's backward takes fewer than {2**31:,} rows in all tables "
            "together; use --index-dtype int64"
        )
    return _cuda_limit(workload) if device_type == "cuda" else _cpu_limit(workload, phase)


def _separated_features(workload: Workload) -> str | None:
    for features in workload.features_by_table():
        for earlier, later in pairwise(features):
            if later != earlier + 1:
                return (
                    "FBGEMM's backward needs a table's features side by side; list "
                    f"{workload.feature_name(later)} right after {workload.feature_name(earlier)}"
                )
    return None


def _cpu_limit(workload: Workload, phase: str) -> str | None:
    if workload.dense and (workload.pooling == "none" or workload.output_dtype != "fp32"):
        return "FBGEMM's dense module always pools to fp32 on a CPU; --no-dense times the fused one"
    if workload.index_dtype == "int32" and workload.layout == "vbe":
        return "FBGEMM's CPU VBE path corrupts memory with int32 indices; use --index-dtype int64"
    if workload.optimizer == "adam":
        return "FBGEMM has Adam only on CUDA; --optimizer sets another"
    if workload.output_dtype == "bf16":
        return "FBGEMM's training module has bf16 output only on CUDA; use --output-dtype fp16"
    if phase == "backward" and workload.weight_decay and _has_vectorised_cpu_step(workload):
        return (
            "FBGEMM's CPU kernel ignores weight decay where rows and output are fp32 and a table "
            "has one feature; use --weight-decay 0"
        )
    if (
        phase == "backward"
        and workload.optimizer == "rowwise-adagrad"
        and max(workload.dim) > CPU_MAX_ADAGRAD_DIM
    ):
        return (
            "FBGEMM's CPU rowwise Adagrad crashes on wide rows; "
            f"the limit here is dim {CPU_MAX_ADAGRAD_DIM:,}"
        )
    return None


def _has_vectorised_cpu_step(workload: Workload) -> bool:
    is_fp32 = workload.weights_dtype == workload.output_dtype == "fp32"
    has_unshared_table = any(len(features) == 1 for features in workload.features_by_table())
    return is_fp32 and has_unshared_table and workload.pooling != "none"


def _cuda_limit(workload: Workload) -> str | None:
    if max(workload.dim) > CUDA_MAX_DIM:
        return f"FBGEMM's CUDA kernels take dims up to {CUDA_MAX_DIM:,}, not {max(workload.dim):,}"
    if max(workload.features, workload.ranks) > CUDA_MAX_GRID:
        return f"FBGEMM's CUDA kernels take at most {CUDA_MAX_GRID:,} features and as many ranks"
    # FBGEMM packs a bag's feature and its sample number into 32 bits.
    max_bags = 2 ** (32 - workload.features.bit_length()) - 1
    for bags, lookups in batch_counts(workload):
        if bags.max() > max_bags:
            return (
                f"with {workload.features:,} features FBGEMM's CUDA kernels take at most "
                f"{max_bags:,} bags "
                f"in one feature, not {bags.max():,}"
            )
        if workload.layout == "vbe" and bags.sum() < workload.features:
            return (
                f"with fewer bags ({bags.sum()}) than features ({workload.features}) FBGEMM's "
                "CUDA forward "
                "returns uninitialised output"
            )
        if lookups.sum(dtype=float) >= 2**31:
            return f"FBGEMM's CUDA kernels take fewer than {2**31:,} indices in a batch"
    return None


def inference_limit(workload: Workload, device_type: str) -> str | None:
    if workload.layout == "vbe":
        return "FBGEMM's inference module has no VBE; use --layout padded"
    if workload.bounds_check_mode.startswith("v2-"):
        mode = workload.bounds_check_mode.removeprefix("v2-")
        return f"FBGEMM's inference module takes no v2 mode; use --bounds-check-mode {mode}"
    per_byte = max(1, 8 // DTYPE_BITS[workload.weights_dtype])
    if odd := [dim for dim in workload.dim if dim % per_byte]:
        return (
            f"{workload.weights_dtype} rows need every dim to be a multiple of {per_byte}, "
            f"and {odd[0]} is not"
        )
    return _cuda_inference_limit(workload) if device_type == "cuda" else None


def _cuda_inference_limit(workload: Workload) -> str | None:
    widest = row_bytes(workload, max(workload.dim))
    limit = _NBIT_CUDA_MAX_ROW_BYTES[workload.weights_dtype]
    if widest > limit:
        return (
            f"FBGEMM's CUDA inference kernels take {workload.weights_dtype} rows up to {limit:,} "
            f"bytes, not {widest:,}"
        )
    if max(Footprint(workload).output_elements) >= 2**31:
        return f"FBGEMM's CUDA inference output holds fewer than {2**31:,} elements"
    return None
