"""Which cases a function can run. It declares nothing, so it is tried on a few tiny bags."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from embbench.backends.function.signature import KernelFunction
from embbench.backends.function.training import differentiate, plain_tensor
from embbench.backends.protocol import Batch, to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.draws import Ints
from embbench.workload.layout import laid_out
from embbench.workload.spec import Workload

_ROWS = 16
_MOST_BAGS = 16  # of a feature
_MOST_RANKS = 4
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


def _matrix(workload: Workload) -> Ints:
    """A few samples, with the workload's own zeros and unequal sizes, so that a function can
    decline those. An edge batch is small enough to keep its sizes.
    """
    drawn = [[math.ceil(size)] * workload.ranks for size in workload.batch_size]
    matrix = np.array(workload.batch_sizes or drawn, dtype=np.int64)
    if not workload.batch_sizes and any(workload.batch_std):
        matrix[0, 0] += 1
    if matrix.sum(axis=1).max() <= _MOST_BAGS:
        return matrix
    has_samples = matrix > 0
    is_kept = has_samples & (has_samples.cumsum(axis=1) <= _MOST_RANKS)
    return np.where(is_kept, np.where(matrix == matrix.max(), 2, 1), 0)


def _lengths(workload: Workload, feature: int, bags: int, *, is_told_pooling: bool) -> Ints:
    """Bags like the feature's own, so that a function for bags of one length can decline others.
    If it is not told the pooling they are short, yet long enough to tell that from a sum.
    """
    size = min(workload.bag_size[feature], _LONGEST_BAG)
    lengths = np.full(bags, max(1, math.ceil(size)) if is_told_pooling else _BAG_SIZE)
    if bags > 1 and (workload.bag_std[feature] or size < 1):
        lengths[0] = 0
    elif bags > 1 and size % 1:
        lengths[0] -= 1
    return lengths


@dataclass(frozen=True)
class _Call:
    tables: Sequence[int]  # one for each feature, or the one that all the bags read
    batch: Batch


class Trial:
    """A function that breaks here is not declined. Its cases run, and fail with the whole story."""

    def __init__(self, function: KernelFunction, workload: Workload, device: torch.device) -> None:
        self._function, self._workload, self._device = function, workload, device
        is_told = workload.pooling == "sum" or bool(function.keywords & {"mode", "workload"})
        self._is_told_pooling = is_told
        matrix = _matrix(workload)
        sizes = tuple(map(tuple, matrix.tolist()))
        self._tiny = replace(workload, rows=(_ROWS,) * workload.tables, batch_sizes=sizes)
        self._tables = Tables(self._tiny, device)
        lengths = [
            _lengths(workload, feature, bags, is_told_pooling=is_told)
            for feature, bags in enumerate(matrix.sum(axis=1))
        ]
        host = laid_out(workload, self._host_batch(matrix, lengths))
        if function.takes_batch:
            self._calls = [_Call(workload.feature_tables, to_device(workload, host, device))]
        else:
            self._calls = list(self._calls_by_dim(host))

    def _host_batch(self, matrix: Ints, lengths: list[Ints]) -> HostBatch:
        offsets = starts_of(np.concatenate(lengths))
        lookups = np.arange(offsets[-1])
        weights = np.ones(len(lookups), np.float32) if self._workload.weighted else None
        return HostBatch(matrix, offsets, lookups % _ROWS, weights)

    def _calls_by_dim(self, host: HostBatch) -> Iterator[_Call]:
        """As in a real run, the function gets the bags of each dim that has any."""
        workload, dims = self._workload, np.array(self._workload.feature_dims)
        for dim in dict.fromkeys(workload.dim):
            features = np.flatnonzero(dims == dim).tolist()
            if host.matrix[features].any():
                lengths = [np.diff(host.offsets_of(feature)) for feature in features]
                own = self._host_batch(host.matrix[features], lengths)
                yield _Call([workload.dim.index(dim)], to_device(workload, own, self._device))

    def why_declined(self, phase: str) -> str | None:
        return next(filter(None, (self._why_declined(call, phase) for call in self._calls)), None)

    def _why_declined(self, call: _Call, phase: str) -> str | None:
        try:
            output, _ = self._make(call, trains=False)
        except NotImplementedError as error:
            return f"the function does not implement this case: {_first_line(error)}"
        except Exception:
            return None
        reason = self._why_unaware(call, output)
        return reason or (self._why_no_step(call) if phase == "backward" else None)

    def has_dense_gradient(self) -> bool:
        with suppress(Exception):
            gradients = _gradients(*self._make(self._calls[0], trains=True))
            return not next(each for each in gradients if each is not None).is_sparse
        return False

    def keeps_row_type(self) -> bool:
        with suppress(Exception):
            output, inputs = self._make(self._calls[0], trains=False)
            return output.dtype == inputs[0].dtype
        return False

    def _make(self, call: _Call, *, trains: bool) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The output, and the inputs that must have a gradient: tables, then per-sample weights."""
        workload, batch, takes_batch = self._workload, call.batch, self._function.takes_batch
        tables = [self._tables.tensor(table).requires_grad_(trains) for table in call.tables]
        followed, weights = list(tables), batch.per_sample_weights
        if weights is not None:
            weights = weights.to(weights.dtype if takes_batch else followed[0].dtype, copy=True)
            if trains and workload.weight_gradients:
                followed.append(weights.requires_grad_())
        inputs: tuple[object, ...] = (followed[0], batch.indices, batch.offsets)
        if takes_batch:
            inputs = (tables, replace(batch, per_sample_weights=weights))
        try:
            output = self._function(workload, inputs, weights)
        except Exception as error:
            if isinstance(error, NotImplementedError) or "workload" not in self._function.keywords:
                raise
            # It may size its work by the workload's rows or batch sizes, which these inputs lack.
            output = self._function(self._tiny, inputs, weights)
        return plain_tensor(output, "output"), followed

    def _why_unaware(self, call: _Call, output: torch.Tensor) -> str | None:
        """A function that is not told the pooling or the layout may be written for this one. If it
        gives the usual result instead, it is right for another case, and not wrong.
        """
        workload, keywords = self._workload, self._function.keywords
        is_told_layout = workload.layout == "vbe" or "workload" in keywords
        if not self._is_told_pooling and self._is_sum(call, output):
            return (
                f"the function sums its bags; for --pooling {workload.pooling}, "
                "add a mode parameter"
            )
        if self._function.takes_batch and not is_told_layout and output.dim() == 1:
            return "the function gives a VBE output; for --layout padded, add a workload parameter"
        return None

    def _is_sum(self, call: _Call, output: torch.Tensor) -> bool:
        batch = call.batch
        if self._function.takes_batch:
            layout = "vbe" if output.dim() == 1 else self._workload.layout
            summing = replace(self._tiny, pooling="sum", layout=layout)
            sums = TorchBag(summing, self._tables, self._device).forward(batch)
        else:
            table = self._tables.tensor(call.tables[0])
            sums = embedding_bag(batch.indices, table, batch.offsets[:-1], mode="sum")
        return output.shape == sums.shape and torch.allclose(output.to(sums), sums, atol=0.05)

    def _why_no_step(self, call: _Call) -> str | None:
        forward_only = "the function is forward only"
        try:
            output, inputs = self._make(call, trains=True)
        except (NameError, AttributeError, LookupError):  # a bug, and no refusal of autograd
            return None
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
