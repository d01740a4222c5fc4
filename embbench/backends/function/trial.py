"""Which cases a function can run. It declares nothing, so it is tried on a few tiny bags."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from embbench.backends.function.signature import KernelFunction
from embbench.backends.function.training import differentiate, plain_tensor
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.layout import laid_out
from embbench.workload.spec import Workload

_ROWS = 16
_BAGS = 2
_BAG_SIZE = 3
_LONGEST_BAG = 4096
# What autograd says of an operator that has no backward.
_NO_DERIVATIVE = re.compile("no autograd formula|derivative for .* is not implemented")


def why_not_callable(function: KernelFunction, workload: Workload) -> str | None:
    if function.takes_batch:
        return None
    if workload.pooling == "none":
        return (
            "a function of (weight, indices, offsets) pools its bags; for --pooling none, "
            "write one of (weights, batch)"
        )
    if workload.weighted and "per_sample_weights" not in function.keywords:
        return "the function takes no weights; for --weighted, add a per_sample_weights parameter"
    return None


def _lengths(workload: Workload, feature: int) -> list[int]:
    """Bags like the feature's own, so that a function for bags of one length can decline others.
    Under another pooling they are short, yet long enough to tell it from a sum.
    """
    usual = min(max(1, round(workload.bag_size[feature])), _LONGEST_BAG)
    length = usual if workload.pooling == "sum" else _BAG_SIZE
    return [0 if workload.bag_std[feature] else length] * (_BAGS - 1) + [length]


class Trial:
    """A function that breaks here is not declined. Its cases run, and fail with the whole story."""

    def __init__(self, function: KernelFunction, workload: Workload, device: torch.device) -> None:
        self._function, self._workload, self._device = function, workload, device
        self._tiny = replace(workload, rows=(_ROWS,) * workload.tables)
        self._tables = Tables(self._tiny, device)
        matrix = np.zeros((workload.features, workload.ranks), np.int64)
        matrix[:, 0] = _BAGS
        offsets = starts_of(np.concatenate([_lengths(workload, f) for f in range(len(matrix))]))
        lookups = np.arange(offsets[-1])
        weights = np.ones(len(lookups), np.float32) if workload.weighted else None
        host = laid_out(workload, HostBatch(matrix, offsets, lookups % _ROWS, weights))
        self._batch = to_device(workload, host, device)

    def why_declined(self, phase: str) -> str | None:
        try:
            output, _ = self._call(trains=False)
        except NotImplementedError as error:
            return f"the function does not implement this case: {_first_line(error)}"
        except Exception:
            return None
        return self._why_unaware(output) or (self._why_no_step() if phase == "backward" else None)

    def has_dense_gradient(self) -> bool:
        with suppress(Exception):
            gradient = _gradients(*self._call(trains=True))[0]
            return gradient is not None and not gradient.is_sparse
        return False

    def keeps_row_type(self) -> bool:
        with suppress(Exception):
            output, inputs = self._call(trains=False)
            return output.dtype == inputs[0].dtype
        return False

    def _call(self, *, trains: bool) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The output, and the inputs that must have a gradient: tables, then per-sample weights."""
        workload, batch, takes_batch = self._workload, self._batch, self._function.takes_batch
        read = workload.feature_tables if takes_batch else workload.feature_tables[:1]
        tables = [self._tables.tensor(table).requires_grad_(trains) for table in read]
        followed, weights = list(tables), batch.per_sample_weights
        if weights is not None:
            weights = weights.to(weights.dtype if takes_batch else followed[0].dtype, copy=True)
            if trains and workload.weight_gradients:
                followed.append(weights.requires_grad_())
        inputs: tuple[object, ...] = (followed[0], batch.indices, batch.offsets)
        if takes_batch:
            inputs = (tables, replace(batch, per_sample_weights=weights))
        return plain_tensor(self._function(workload, inputs, weights), "output"), followed

    def _why_unaware(self, output: torch.Tensor) -> str | None:
        """A function that is not told the pooling or the layout may be written for this one. If it
        gives the usual result instead, it is right for another case, and not wrong.
        """
        workload, keywords = self._workload, self._function.keywords
        is_told_pooling = workload.pooling == "sum" or bool(keywords & {"mode", "workload"})
        is_told_layout = workload.layout == "vbe" or "workload" in keywords
        if not is_told_pooling and self._is_sum(output):
            return (
                f"the function sums its bags; for --pooling {workload.pooling}, "
                "add a mode parameter"
            )
        if self._function.takes_batch and not is_told_layout and output.dim() == 1:
            return "the function gives a VBE output; for --layout padded, add a workload parameter"
        return None

    def _is_sum(self, output: torch.Tensor) -> bool:
        if self._function.takes_batch:
            layout = "vbe" if output.dim() == 1 else "padded"
            summing = replace(self._tiny, pooling="sum", layout=layout)
            sums = TorchBag(summing, self._tables, self._device).forward(self._batch)
        else:
            table = self._tables.tensor(self._workload.feature_tables[0])
            sums = embedding_bag(self._batch.indices, table, self._batch.offsets[:-1], mode="sum")
        return output.shape == sums.shape and torch.allclose(output.to(sums), sums, atol=0.05)

    def _why_no_step(self) -> str | None:
        forward_only = "the function is forward only"
        try:
            output, inputs = self._call(trains=True)
        except Exception as error:
            return f"{forward_only}: under autograd, {_first_line(error)}"
        try:
            gradients = _gradients(output, inputs)
        except Exception as error:
            is_absent = isinstance(error, NotImplementedError) or _NO_DERIVATIVE.search(str(error))
            return f"{forward_only}: {_first_line(error)}" if is_absent else None
        has_weights = self._workload.weight_gradients
        if all(gradient is None for gradient in gradients[: -1 if has_weights else None]):
            return (
                f"{forward_only}: its output has no gradient for its weights. "
                "A torch.autograd.Function can give it one"
            )
        if has_weights and gradients[-1] is None:
            return "the function gives per_sample_weights no gradient; use --no-weight-gradients"
        return None


def _gradients(output: torch.Tensor, inputs: list[torch.Tensor]) -> list[torch.Tensor | None]:
    return differentiate(output, inputs, torch.ones_like(output))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
