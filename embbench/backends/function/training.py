"""Turns the gradient that autograd gives a table, sparse or dense, into an optimizer step."""

from collections.abc import Sequence

import torch

from embbench.backends.protocol import Region
from embbench.backends.tables import gather_rows
from embbench.backends.torch.optimizer import SparseOptimizer
from embbench.backends.torch.row_sums import find_runs, sum_by_row
from embbench.workload.spec import Workload


def plain_tensor(value: object, what: str) -> torch.Tensor:
    """A subclass could put its work off until it is read, or leave out what nobody reads."""
    if type(value) is not torch.Tensor:
        raise TypeError(f"the function's {what} is a {type(value).__name__}, not a plain tensor")
    return value


def differentiate(
    output: torch.Tensor, inputs: Sequence[torch.Tensor], gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    """None for an input that the output does not depend on."""
    if not output.requires_grad:
        return [None] * len(inputs)
    gradients = torch.autograd.grad(output, inputs, gradient.to(output.dtype), allow_unused=True)
    return [None if each is None else plain_tensor(each, "gradient") for each in gradients]


def leaf_of(weights: torch.Tensor) -> torch.Tensor:
    """The same memory, for autograd to follow. Features that share a table get a leaf each, since
    autograd cannot add sparse fp16 gradients.
    """
    return weights.detach().requires_grad_()


class TrainedTable:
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
        listed = joined([each._indices()[0] for each in gradients])
        values = joined([each._values() for each in gradients]).float()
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


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _check_other_rows(rows_with_gradient: torch.Tensor, lookups: torch.Tensor) -> None:
    """A step reads only the rows that were looked up, which must not excuse the others."""
    if stray := int(torch.isin(rows_with_gradient.unique(), lookups, invert=True).sum()):
        raise ValueError(
            f"the function's gradient is not zero in {stray:,} rows that were not looked up"
        )
