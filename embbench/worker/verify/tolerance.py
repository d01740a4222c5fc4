"""How far rounding may take a right kernel from the reference, and the error for a wrong one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum

import torch

from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.mistakes import Comparison, Mistakes
from embbench.workload.spec import Workload

ULP = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
LARGEST_GRADIENT = 2.0**10
LARGEST_FP16 = 65_504.0
_CRAFTED_IDS = "made-up ids that repeat rows and reach both ends of each table"


def uses_fp16(workload: Workload) -> bool:
    return "fp16" in (workload.weights_dtype, workload.output_dtype)


def _sums_ulp(kernel: LoadedBackend, phase: str) -> float:
    """The precision that a kernel claims for the terms and partial sums of one pass: the finer of
    its rows' and its output's, unless it says that its sums are as narrow as its rows.
    """
    workload = kernel.workload
    rows = ULP.get(workload.weights_dtype, ULP["fp16"])  # quantised rows may be unpacked in fp16
    return rows if phase in kernel.backend.narrow_sums else min(rows, ULP[workload.output_dtype])


def sum_tolerance(
    kernel: LoadedBackend,
    phase: str,
    sums: torch.Tensor,
    lengths: torch.Tensor,
    largest_term: torch.Tensor,
) -> torch.Tensor:
    """The tolerance of that pass's sums of `lengths` terms, before a mean's division.

    A coarser output excuses only the rounding of the finished sum. A kernel that narrows the terms
    or their partial sums then fails wherever they nearly cancel.
    """
    workload, ulp = kernel.workload, _sums_ulp(kernel, phase)
    root, sizes = lengths.sqrt(), sums.abs()
    # The roundings of distinct terms mostly cancel. When a long bag repeats one row, they can all
    # go one way, each by half a unit of the sum so far.
    additions = ULP["fp32"] * torch.maximum(2 * root, lengths / 4)
    relative = max(ulp, ULP[workload.output_dtype]) + additions
    if workload.pooling == "mean":  # embedding_bag also rounds the length to the table's type
        relative = relative + (lengths > 2 / ulp) * ulp / 2
    tolerance = sizes * relative + largest_term * root * (ulp + ULP["fp32"] * lengths)
    if workload.pooling == "mean" and ulp == ULP["fp16"]:  # the sum may overflow, and the mean not
        tolerance.masked_fill_(sizes + tolerance >= LARGEST_FP16, torch.inf)
    return tolerance


def gradient_error(kernel: LoadedBackend, lengths: torch.Tensor) -> torch.Tensor:
    """The relative error of a lookup's part in its row's gradient, given its bag's length."""
    # The lookups of one bag share a gradient, so their rounding errors add up faster.
    workload, root = kernel.workload, lengths.double().sqrt()
    # Without a claim, long bags get no more for 16-bit sums, which would hide other mistakes.
    growth = root if "backward" in kernel.backend.narrow_sums else root.clamp(max=4)
    error = 8 * ULP["fp32"] * root + _sums_ulp(kernel, "backward") / 2 * growth
    # FBGEMM's CUDA kernel stores a mean's divided gradient in the output's type.
    if workload.pooling == "mean":
        error += ULP[workload.output_dtype] / 2
    # A kernel may clip in the gradient's own type, which rounds the bound.
    if 0 < (bound := workload.max_gradient) < LARGEST_GRADIENT:
        rounded = torch.tensor(bound, dtype=TORCH_DTYPES[workload.output_dtype]).item()
        error += abs(rounded - bound) / bound
    return error


class Stage(Enum):
    """Where in a verification a result was wrong, as its reason says so."""

    EDGE = "{edge}, {reason}"
    TRAINING = "in training, {reason}"
    PROBES = f"after a step with {{gradient}} in a few bags, on {_CRAFTED_IDS}, {{reason}}"
    STEPS = "after {steps:,} steps, {reason}"
    TIMED_CALL = "in a timed call, {reason}"
    TIMED_STEP = (
        "in a timed call in training, {reason}; were its rows stale, or an earlier update wrong?"
    )
    AFTER_TIMING = "after the timing, {reason}"
    STEP_AFTER_TIMING = "in a step after the timing, {reason}"
    CRAFTED = f"on {_CRAFTED_IDS}, {{reason}}"
    SAME_MEMORY = (
        "with other indices in the same memory, {reason}. Check that no work is reused from an "
        "earlier call"
    )
    STEP_IN_SAME_MEMORY = (
        "with other indices in the same memory, {reason}. Check that the gradients of a repeated "
        "row are summed, and that no work is reused from an earlier call"
    )


class WrongResultError(Exception):
    """The kernel ran, and what it computed is wrong."""

    def __init__(self, reason: str, mistakes: Mistakes | None = None) -> None:
        super().__init__(reason)
        self.mistakes = mistakes
        self.stages: list[Stage] = []  # the outermost first


@contextmanager
def during(stage: Stage, **details: object) -> Iterator[None]:
    try:
        yield
    except WrongResultError as error:
        error.args = (stage.value.format(reason=error, **details),)
        error.stages.insert(0, stage)
        raise


def check(
    workload: Workload, compared: Iterable[Comparison], in_full: Iterable[Comparison] = ()
) -> None:
    """Raises if any value is beyond its tolerance. The reason describes `in_full`, which is read
    only then, or without it the piece that failed.
    """
    for comparison in compared:
        if not _wrong_values(workload, comparison).any():
            continue
        mistakes = Mistakes(workload)
        for piece in in_full or [comparison]:
            mistakes.add(piece, _wrong_values(workload, piece))
        if not mistakes.wrong_items:
            raise WrongResultError("some values were wrong, and right when they were read again")
        raise WrongResultError(mistakes.reason(), mistakes)


def _wrong_values(workload: Workload, comparison: Comparison) -> torch.Tensor:
    expected, tolerance = comparison.expected, comparison.tolerance
    is_wrong = ~((comparison.actual - expected).abs() <= tolerance)  # true for NaN too
    # In fp16 even a right kernel overflows on very hot rows, so such values are not judged.
    if uses_fp16(workload) and is_wrong.any():
        is_wrong &= expected.abs() + tolerance < LARGEST_FP16
    return is_wrong
