"""How far rounding may take a right kernel from the reference, and the error for a wrong one."""

from collections.abc import Callable

import torch

from embbench.worker.verify.mistakes import Mistakes
from embbench.workload.spec import Workload

ULP = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
_LARGEST_FP16 = 65_504.0


class WrongResultError(Exception):
    """The kernel ran, and what it computed is wrong."""


def uses_fp16(workload: Workload) -> bool:
    return "fp16" in (workload.weights_dtype, workload.output_dtype)


def _rows_ulp(workload: Workload) -> float:
    """embedding_bag sums and weighs in the table's type. Quantised rows may be unpacked in fp16."""
    return ULP.get(workload.weights_dtype, ULP["fp16"])


def coarsest_ulp(workload: Workload) -> float:
    return max(_rows_ulp(workload), ULP[workload.output_dtype])


def sum_tolerance(
    workload: Workload, sums: torch.Tensor, lengths: torch.Tensor, largest_term: torch.Tensor
) -> torch.Tensor:
    """The tolerance of sums of `lengths` terms, accumulated in fp32.

    The output's type excuses only the rounding of the finished sum. A kernel that narrows the terms
    to it then fails wherever they nearly cancel.
    """
    root = lengths.sqrt()
    # The roundings of distinct terms mostly cancel. When a long bag repeats one row, they can all
    # go one way, each by half a unit of the sum so far.
    additions = ULP["fp32"] * torch.maximum(2 * root, lengths / 4)
    relative = coarsest_ulp(workload) + additions
    if workload.pooling == "mean":  # embedding_bag also rounds the length to the table's type
        relative = relative + (lengths > 2 / _rows_ulp(workload)) * _rows_ulp(workload) / 2
    of_the_sum = sums.abs() * relative
    return of_the_sum + largest_term * root * (_rows_ulp(workload) + ULP["fp32"] * lengths)


def wrong_values(
    workload: Workload, actual: torch.Tensor, expected: torch.Tensor, tolerance: torch.Tensor
) -> torch.Tensor:
    """Marks the values that are beyond their tolerance."""
    is_wrong = ~((actual - expected).abs() <= tolerance)  # true for NaN too
    # In fp16 even a right kernel overflows on very hot rows, so such values are not judged.
    if uses_fp16(workload) and is_wrong.any():
        is_wrong &= expected.abs() + tolerance < _LARGEST_FP16
    return is_wrong


def check_close(
    workload: Workload,
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: torch.Tensor,
    name_row: Callable[[int], str],
) -> None:
    """Raise if any value is beyond its tolerance. The tensors are [rows, columns]."""
    is_wrong = wrong_values(workload, actual, expected, tolerance)
    if is_wrong.any():
        mistakes = Mistakes(workload)
        mistakes.add((actual, expected, tolerance), is_wrong, name_row, {})
        # Only a row that no step has touched is allowed no rounding at all.
        is_untouched = not tolerance.expand_as(is_wrong)[is_wrong].any()
        shared = ["in rows that should not have changed"] if is_untouched else []
        raise WrongResultError(mistakes.reason(shared=shared))
