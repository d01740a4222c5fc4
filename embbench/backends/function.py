"""A kernel that is a function, as a backend. All that is added around the function is timed.

Its parameters say which of the two kinds it is, and what it wants to be told.

Autograd gives each table a gradient, sparse or dense, which becomes an optimizer step. A function
declares nothing, so the cases that it can run are found by a trial on small tables.
"""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from embbench.backends.protocol import Backend, Batch, Region, to_device
from embbench.backends.tables import TORCH_DTYPES, Tables, gather_rows
from embbench.backends.torch.bag import Group, Lookups, TorchBag
from embbench.backends.torch.sparse import SparseOptimizer, clip, find_runs, sum_by_row
from embbench.errors import UserError
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.byte_counts import Footprint, element_bytes
from embbench.workload.draws import Ints
from embbench.workload.edges import few_rows
from embbench.workload.inputs import timed_batches, with_matrix
from embbench.workload.layout import laid_out
from embbench.workload.spec import Workload

Function = Callable[..., Any]

_FORMS = "(weight, indices, offsets) or (weights, batch)"
# A name's position, and the number of inputs, in the form that has it.
_PLACES = {"weight": (0, 3), "weights": (0, 2), "indices": (1, 3), "offsets": (2, 3)}
_KEYWORDS = ("mode", "per_sample_weights", "workload")

_NOTHING = torch.empty(0)
_FEWEST_TRIAL_ROWS = 16
_FEW_LOOKUPS = 2**12  # batches with no more are tried as they are
_MOST_TRIAL_RANKS = 4
_SHORT_BAG, _LONGEST_TRIAL_BAG = 3, 4096
# What autograd says of an operator that has no backward.
_NO_DERIVATIVE = re.compile("no autograd formula|derivative for .* is not implemented")


def backend_of(function: Function, name: str) -> type[Backend]:
    if isinstance(function, type):
        if not issubclass(function, torch.autograd.Function):
            raise UserError(
                f"{name} is a class, but no subclass of embbench.Backend; name an instance of it"
            )
        function = function.apply
    try:
        signature = inspect.signature(_described(function))
    except (TypeError, ValueError):
        raise UserError(f"{name} has no signature; call it from a function of {_FORMS}") from None
    # What a partial has bound is the author's choice, and is not overruled.
    bound = function.keywords if isinstance(function, partial) else {}
    keywords = frozenset(_KEYWORDS).intersection(signature.parameters).difference(bound)
    inputs = _inputs(signature)
    try:
        signature.bind(*inputs, **dict.fromkeys(keywords))
    except TypeError:  # it needs an argument that embbench does not have
        inputs = []
    # The names show where the order is another, as in torch's own embedding_bag.
    is_misplaced = any(
        given in _PLACES and _PLACES[given] != (place, len(inputs))
        for place, given in enumerate(inputs[1:], start=1)
    )
    if len(inputs) not in (2, 3) or is_misplaced:
        raise UserError(
            f"{name} takes ({', '.join(signature.parameters)}), but a kernel is a subclass of "
            f"embbench.Backend, or a function of {_FORMS}. Give its other parameters defaults, "
            "or call it from such a function"
        )
    if _autograd_class(function) and keywords:
        function = partial(_call_by_position, function, signature)
    adapter = _BatchFunction if len(inputs) == 2 else _BagFunction
    members = {"function": staticmethod(function), "keywords": keywords}
    return type(adapter.__name__, (adapter,), members)


def _inputs(signature: inspect.Signature) -> list[str]:
    """The parameters that are filled by position."""
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and (parameter.default is parameter.empty or name in ("indices", "offsets", "batch"))
        and name not in _KEYWORDS
    ]


def _described(function: Function) -> Function:
    """Modules and autograd functions take any arguments, and pass them on to their `forward`."""
    if isinstance(function, partial):
        return partial(_described(function.func), *function.args, **function.keywords)
    if isinstance(function, torch.nn.Module):
        forward: Function = getattr(function, "_orig_mod", function).forward  # if it is compiled
        return forward
    if owner := _autograd_class(function):
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return partial(owner.forward, None) if takes_context else owner.forward
    return function


def _autograd_class(function: Function) -> type[torch.autograd.Function] | None:
    owner = getattr(inspect.unwrap(function), "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _call_by_position(
    apply: Function, signature: inspect.Signature, *inputs: object, **keywords: object
) -> Any:
    """An autograd function's `apply` follows only positional arguments."""
    arguments = signature.bind(*inputs, **keywords)
    arguments.apply_defaults()
    return apply(*arguments.args)


class _Function(Backend):
    function: ClassVar[Function]
    keywords: ClassVar[frozenset[str]]  # those of _KEYWORDS that it has
    takes_batch = False  # true for (weights, batch), and false for (weight, indices, offsets)
    honours = TorchBag.honours
    narrow_sums: tuple[str, ...] = ("backward",)  # autograd gives a gradient the rows' type

    @classmethod
    def call_for(
        cls, workload: Workload, inputs: tuple[object, ...], weights: torch.Tensor | None
    ) -> object:
        known = {"mode": workload.pooling, "per_sample_weights": weights, "workload": workload}
        return cls.function(*inputs, **{name: known[name] for name in cls.keywords})

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        reason = super().unsupported(workload, device, phase)
        return reason or _Trial(cls, workload, device).why_declined(phase)

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        scratch = TorchBag.scratch_bytes(workload, device, trains)
        if not trains:
            return scratch
        element = element_bytes(workload.weights_dtype)
        if _Trial(cls, workload, device).has_dense_gradient():
            leaves = workload.feature_tables if cls.takes_batch else range(workload.tables)
            return scratch + element * sum(workload.rows[t] * workload.dim[t] for t in leaves)
        # A sparse gradient has a row for each lookup, and a 16-bit one is summed in float32.
        elements = int(max(Footprint(workload).looked_up_elements))
        return scratch + elements * (4 if element == 4 else 4 + element)

    @classmethod
    def extra_work(cls, workload: Workload, device: torch.device, phase: str) -> dict[str, str]:
        narrow_sums = TorchBag.extra_work(workload, device, phase)
        return narrow_sums if narrow_sums and _Trial(cls, workload, device).keeps_row_type() else {}

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._trained: dict[int, _TrainedTable] = {}  # empty until training starts
        self.call: Callable[..., object] = partial(self.call_for, workload)

    def _claimed(self, output: object, weight: torch.Tensor) -> torch.Tensor:
        """A function claims a precision by the type that it returns."""
        tensor = _plain_tensor(output)
        self.narrow_sums = (
            ("forward", "backward") if tensor.dtype == weight.dtype else ("backward",)
        )
        return tensor

    def _followed(self, sample_weights: torch.Tensor | None) -> torch.Tensor | None:
        """Autograd follows the per-sample weights only where their gradient is asked for."""
        if sample_weights is not None and self._trained and self.workload.weight_gradients:
            return _leaf_of(sample_weights)
        return sample_weights

    def regions(self) -> list[Region]:
        steps = [region for table in self._trained.values() for region in table.regions()]
        return super().regions() + steps


class _BagFunction(_Function, TorchBag):
    """The torch backend, with the function in the place of embedding_bag."""

    def forward(self, batch: Batch) -> torch.Tensor:
        self._calls: list[tuple[Lookups, torch.Tensor]] = []  # for each group, while training
        return super().forward(batch)

    def _pool(self, group: Group, part: Lookups) -> torch.Tensor:
        weight = self._leaves[group.dim] if self._trained else group.weights
        if part.weights is not None:  # embedding_bag wants them in the rows' type
            part = replace(part, weights=self._followed(part.weights.to(weight.dtype)))
        if bags := len(part.offsets) - 1:
            pooled = self._claimed(
                self.call((weight, part.rows, part.offsets), part.weights), weight
            )
        else:
            pooled = group.weights[:0]
        if pooled.shape != (bags, group.dim):
            raise ValueError(
                f"the function returned {list(pooled.shape)} for {bags} bags of dim {group.dim}. "
                "It must give [bags, dim], and offsets hold the end, as with "
                "include_last_offset=True"
            )
        if self._trained:
            self._calls.append((part, pooled))
        return (pooled.detach() if pooled.requires_grad else pooled).contiguous()

    def start_training(self) -> None:
        self._trained = {
            dim: _TrainedTable(self.workload, group.weights) for dim, group in self._groups.items()
        }
        self._leaves = {dim: _leaf_of(group.weights) for dim, group in self._groups.items()}

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        clip(self.workload, gradient)
        calls, self._calls = self._calls, []
        matrix = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
        gradients = self._by_group(gradient, matrix, [part for part, _ in calls])
        by_group = []
        for dim, (part, pooled), per_bag in zip(self._groups, calls, gradients, strict=True):
            of_rows, of_weights = _differentiate(
                pooled, per_bag.view(pooled.shape), [self._leaves[dim]], part.weights
            )
            self._trained[dim].step(of_rows, part.rows)
            by_group.append(of_weights)
            del of_rows  # before the next group's are made
        if self.workload.weight_gradients:
            self._weight_gradients = self._in_input_order(batch, by_group)


class _BatchFunction(_Function):
    """The function gets each feature's table and the whole batch, and lays out the output."""

    takes_batch = True

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._tables = [tables.tensor(table) for table in range(workload.tables)]
        self._weights = [self._tables[table] for table in workload.feature_tables]
        self._features_by_table = workload.features_by_table()

    def forward(self, batch: Batch) -> torch.Tensor:
        self._sample_weights = self._followed(batch.per_sample_weights)
        if self._sample_weights is not batch.per_sample_weights:
            batch = replace(batch, per_sample_weights=self._sample_weights)
        output = self.call((self._weights, batch), self._sample_weights)
        return self._claimed(output, self._tables[0]).to(TORCH_DTYPES[self.workload.output_dtype])

    def start_training(self) -> None:
        self._trained = {
            table: _TrainedTable(self.workload, rows) for table, rows in enumerate(self._tables)
        }
        self._weights = [_leaf_of(weights) for weights in self._weights]

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        clip(self.workload, gradient)
        gradients, self._weight_gradients = _differentiate(
            output, gradient, self._weights, self._sample_weights
        )
        lookups = batch.indices.tensor_split(batch.offset_per_feature[1:-1])
        for table, features in enumerate(self._features_by_table):
            if features:
                rows = _joined([lookups[feature] for feature in features])
                self._trained[table].step([gradients[feature] for feature in features], rows)

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        return self._tables[table].index_select(0, rows)

    def read_weight_gradients(self) -> torch.Tensor:
        return self._weight_gradients


def _plain_tensor(value: object, what: str = "output") -> torch.Tensor:
    """A subclass could put its work off until it is read, or leave out what nobody reads."""
    if type(value) is not torch.Tensor:
        raise TypeError(f"the function's {what} is a {type(value).__name__}, not a plain tensor")
    return value


def _gradients(
    output: torch.Tensor, gradient: torch.Tensor, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """None for an input that the output does not depend on."""
    if not output.requires_grad:
        return [None] * len(inputs)
    gradients = torch.autograd.grad(output, inputs, gradient.to(output.dtype), allow_unused=True)
    return [None if each is None else _plain_tensor(each, "gradient") for each in gradients]


def _differentiate(
    output: torch.Tensor,
    gradient: torch.Tensor,
    leaves: list[torch.Tensor],
    sample_weights: torch.Tensor | None,
) -> tuple[list[torch.Tensor | None], torch.Tensor]:
    """The gradients of one call's leaves, and that of its per-sample weights, which is empty unless
    it was asked for.
    """
    if sample_weights is None or not sample_weights.requires_grad:
        return _gradients(output, gradient, leaves), _NOTHING
    *of_leaves, of_weights = _gradients(output, gradient, [*leaves, sample_weights])
    return of_leaves, torch.zeros_like(sample_weights) if of_weights is None else of_weights


def _leaf_of(weights: torch.Tensor) -> torch.Tensor:
    """The same memory, for autograd to follow. Features that share a table get a leaf each, since
    autograd cannot add sparse fp16 gradients.
    """
    return weights.detach().requires_grad_()


class _TrainedTable:
    def __init__(self, workload: Workload, weights: torch.Tensor) -> None:
        self.optimizer = SparseOptimizer(workload, weights)
        self._rows, self._dim = weights.shape
        # Comparing ids makes the host wait for a GPU. Only this step does so, and is never timed.
        self._is_first_step = True
        self._lists_the_lookups = False  # a sparse gradient has an entry for each, in their order

    def step(self, gradients: Sequence[torch.Tensor | None], lookups: torch.Tensor) -> None:
        """There is a gradient for each of the table's leaves."""
        given = [
            gradient
            for gradient in gradients
            if gradient is not None and (not gradient.is_sparse or gradient._nnz())
        ]
        self.optimizer.step(*self._row_gradients(given, lookups))
        self._is_first_step = False

    def regions(self) -> list[Region]:
        return [(self, "_row_gradients", "lookup"), (self.optimizer, "step", "optimizer")]

    def _row_gradients(
        self, gradients: list[torch.Tensor], lookups: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows that were looked up, as `sum_by_row` lists them, and the float32 gradient of
        each. Adam and weight decay move exactly those rows, whichever rows the gradients list.
        """
        if not (gradients and all(each.is_sparse and each.sparse_dim() == 1 for each in gradients)):
            return self._from_dense(gradients, lookups)
        listed = _joined([each._indices()[0] for each in gradients])
        values = _joined([each._values() for each in gradients]).float()
        listed_rows, sums = sum_by_row(listed, values, self._rows)
        if self._is_first_step:
            _check_other_rows(listed_rows[sums.any(dim=1)], lookups)
            self._lists_the_lookups = torch.equal(listed, lookups.long())
        if self._lists_the_lookups and len(listed) == len(lookups):
            return listed_rows, sums
        rows, _ = find_runs(lookups.sort().values, self._rows)
        places = torch.searchsorted(listed_rows, rows).clamp_(max=len(listed_rows) - 1)
        is_listed = listed_rows.index_select(0, places) == rows
        return rows, gather_rows(sums, places).mul_(is_listed.unsqueeze(1))

    def _from_dense(
        self, gradients: list[torch.Tensor], lookups: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, _ = find_runs(lookups.sort().values, self._rows)
        summed = torch.zeros(len(rows), self._dim, device=rows.device)
        for dense in map(torch.Tensor.to_dense, gradients):
            summed += gather_rows(dense, rows)
            if self._is_first_step:
                _check_other_rows(dense.any(dim=1).nonzero(), lookups)
        return rows, summed


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _check_other_rows(rows_with_gradient: torch.Tensor, lookups: torch.Tensor) -> None:
    """A step reads only the rows that were looked up, which must not excuse the others."""
    if stray := int(torch.isin(rows_with_gradient.unique(), lookups, invert=True).sum()):
        raise ValueError(
            f"the function's gradient is not zero in {stray:,} rows that were not looked up"
        )


class _Trial:
    """A function that breaks here is not declined. Its cases run, and fail with the whole story.

    A few made-up bags stand in for large batches. If the function refuses those, it is asked again
    with the real bags, since it may depend on anything that they have, such as even batch sizes.
    """

    def __init__(self, adapter: type[_Function], workload: Workload, device: torch.device) -> None:
        self._adapter, self._workload, self._device = adapter, workload, device
        self._keywords = adapter.keywords
        is_told = workload.pooling == "sum" or bool(self._keywords & {"mode", "workload"})
        self._is_told_pooling = is_told
        self._rows = few_rows(workload, range(workload.tables), _FEWEST_TRIAL_ROWS)
        self._tables = Tables(replace(workload, rows=self._rows), device)
        # Real bags of one lookup could not tell a sum from a mean.
        self._has_real_bags = is_told and Footprint(workload).lookups.sum() <= _FEW_LOOKUPS
        self._take(timed_batches(workload) if self._has_real_bags else [self._made_up_batch()])

    def _made_up_batch(self) -> HostBatch:
        workload, matrix = self._workload, _trial_matrix(self._workload)
        lengths = [
            _trial_lengths(workload, feature, bags, is_told_pooling=self._is_told_pooling)
            for feature, bags in enumerate(matrix.sum(axis=1))
        ]
        offsets = starts_of(np.concatenate(lengths))
        weights = np.ones(offsets[-1], np.float32) if workload.weighted else None
        return HostBatch(matrix, offsets, np.arange(offsets[-1]), weights)

    def _take(self, batches: list[HostBatch]) -> None:
        workload = self._workload
        self._tiny = with_matrix(workload, batches[0].matrix.tolist(), rows=self._rows)
        in_range = (replace(batch, indices=batch.indices % min(self._rows)) for batch in batches)
        self._batches = [
            to_device(workload, laid_out(workload, batch), self._device) for batch in in_range
        ]

    def _forward(self, *, trains: bool) -> torch.Tensor:
        """Runs the backend on each batch, and notes the function's calls on the last."""
        backend = self._adapter(self._tiny, self._tables, self._device)
        backend.call = self._call
        if trains:
            backend.start_training()
        try:
            for batch in self._batches:
                # An output, and the inputs that need a gradient: tables, then per-sample weights.
                self._calls: list[tuple[torch.Tensor, list[Any]]] = []
                output = backend.forward(batch)
        except Exception:
            if self._has_real_bags:
                raise
            self._has_real_bags = True
            self._take(timed_batches(self._workload))
            return self._forward(trains=trains)
        return output

    def _call(self, inputs: tuple[Any, ...], weights: torch.Tensor | None) -> object:
        try:
            output = self._adapter.call_for(self._workload, inputs, weights)
        except Exception as error:
            if isinstance(error, NotImplementedError) or "workload" not in self._keywords:
                raise
            # It may size its work by the workload's rows or batch sizes, which these inputs lack.
            output = self._adapter.call_for(self._tiny, inputs, weights)
        tables = inputs[0] if self._adapter.takes_batch else [inputs[0]]
        followed = [*tables, weights] if self._workload.weight_gradients else tables
        self._calls.append((_plain_tensor(output), followed))
        return output

    def _backward(self) -> list[list[torch.Tensor | None]]:
        return [
            _gradients(output, torch.ones_like(output), inputs) for output, inputs in self._calls
        ]

    def has_dense_gradient(self) -> bool:
        with suppress(Exception):
            self._forward(trains=True)
            return not next(each for each in self._backward()[0] if each is not None).is_sparse
        return False

    def keeps_row_type(self) -> bool:
        with suppress(Exception):
            self._forward(trains=False)
            output, (table, *_) = self._calls[0]
            return bool(output.dtype == table.dtype)
        return False

    def why_declined(self, phase: str) -> str | None:
        workload, takes_batch = self._workload, self._adapter.takes_batch
        if not takes_batch and workload.pooling == "none":
            return (
                "a function of (weight, indices, offsets) pools its bags; for --pooling none, "
                "write one of (weights, batch)"
            )
        if not takes_batch and workload.weighted and "per_sample_weights" not in self._keywords:
            return (
                "the function takes no weights; for --weighted, add a per_sample_weights parameter"
            )
        try:
            output = self._forward(trains=False)
        except NotImplementedError as error:
            return f"the function does not implement this case: {_first_line(error)}"
        except Exception:
            return None
        # A function that is not told the pooling or the layout may be written for this one. If it
        # gives the usual result instead, it is right for another case, and not wrong.
        layout = "vbe" if output.dim() == 1 else workload.layout
        if not self._is_told_pooling and self._is_sum(output, layout):
            return (
                f"the function sums its bags; for --pooling {workload.pooling}, "
                "add a mode parameter"
            )
        if layout != workload.layout and "workload" not in self._keywords:
            return "the function gives a VBE output; for --layout padded, add a workload parameter"
        return self._why_no_step() if phase == "backward" else None

    def _is_sum(self, output: torch.Tensor, layout: str) -> bool:
        summing = replace(self._tiny, pooling="sum", layout=layout)
        sums = TorchBag(summing, self._tables, self._device).forward(self._batches[-1])
        return output.shape == sums.shape and torch.allclose(output, sums, rtol=0.02, atol=0.05)

    def _why_no_step(self) -> str | None:
        forward_only = "the function is forward only"
        try:
            self._forward(trains=True)
        except (NameError, AttributeError, LookupError):  # a bug, and no refusal of autograd
            return None
        except Exception as error:
            return f"{forward_only}: under autograd, {_first_line(error)}"
        try:
            by_call = self._backward()
        except Exception as error:
            is_absent = isinstance(error, NotImplementedError) or _NO_DERIVATIVE.search(str(error))
            return f"{forward_only}: {_first_line(error)}" if is_absent else None
        has_weights = self._workload.weight_gradients
        if any(
            all(each is None for each in found[: -1 if has_weights else None]) for found in by_call
        ):
            return (
                f"{forward_only}: its output has no gradient for its weights. "
                "A torch.autograd.Function can give it one"
            )
        if has_weights and any(found[-1] is None for found in by_call):
            return "the function gives per_sample_weights no gradient; use --no-weight-gradients"
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _trial_matrix(workload: Workload) -> Ints:
    """A few samples, with the workload's zeros and unequal sizes."""
    drawn = [[math.ceil(size)] * workload.ranks for size in workload.batch_size]
    matrix = np.array(workload.batch_sizes or drawn, dtype=np.int64)
    if not workload.batch_sizes and any(workload.batch_std):
        matrix[0, 0] += 1
    has_samples = matrix > 0
    is_kept = has_samples & (has_samples.cumsum(axis=1) <= _MOST_TRIAL_RANKS)
    return np.where(is_kept, np.where(matrix == matrix.max(), 2, 1), 0)


def _trial_lengths(workload: Workload, feature: int, bags: int, *, is_told_pooling: bool) -> Ints:
    """Bags like the feature's, so that a function for bags of one length can decline others.
    If it is not told the pooling they are short, yet long enough to tell that from a sum.
    """
    size = min(workload.bag_size[feature], _LONGEST_TRIAL_BAG)
    lengths = np.full(bags, max(1, math.ceil(size)) if is_told_pooling else _SHORT_BAG)
    if bags > 1 and (workload.bag_std[feature] or size < 1):
        lengths[0] = 0
    elif bags > 1 and size % 1:
        lengths[0] -= 1
    return lengths
