"""How far rounding may take a right kernel from the reference, and the error for a wrong one."""

from collections.abc import Callable

import torch

from embbench.workload.spec import Workload

ULP = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
_LARGEST_FP16 = 65_504.0


class WrongResultError(Exception):
    """The kernel ran, and what it computed is wrong."""


def uses_fp16(workload: Workload) -> bool:
    return "fp16" in (workload.weights_dtype, workload.output_dtype)


def coarsest_ulp(workload: Workload) -> float:
    """embedding_bag sums and weighs in the table's type. Quantised rows may be unpacked in fp16."""
    return max(ULP.get(workload.weights_dtype, ULP["fp16"]), ULP[workload.output_dtype])


def sum_tolerance(
    workload: Workload, sums: torch.Tensor, lengths: torch.Tensor, largest_term: torch.Tensor
) -> torch.Tensor:
    """The tolerance of sums of `lengths` terms, accumulated in fp32."""
    coarse, root = coarsest_ulp(workload), lengths.sqrt()
    of_the_sum = sums.abs() * (coarse + 2 * ULP["fp32"] * root)
    return of_the_sum + largest_term * root * (coarse + ULP["fp32"] * lengths)


def check_close(
    workload: Workload,
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: torch.Tensor,
    name_row: Callable[[int], str],
) -> None:
    """Raise if any value is beyond its tolerance. The tensors are [rows, columns]."""
    is_close = (actual - expected).abs() <= tolerance  # false for NaN too
    if is_close.all():
        return
    # In fp16 even a right kernel overflows on very hot rows, so such values are not judged.
    if uses_fp16(workload):
        is_close |= ~(expected.abs() + tolerance < _LARGEST_FP16)
    for row, column in (~is_close).nonzero()[:1].tolist():
        raise WrongResultError(
            f"{name_row(row)}, column {column} is {actual[row, column]:.6g}, "
            f"but the float64 reference gives {expected[row, column]:.6g}"
        )
