"""Turns the gradient that autograd gives a table, sparse or dense, into an optimizer step."""

from collections.abc import Sequence

import torch

from embbench.backends.protocol import Region
from embbench.backends.torch.optimizer import SparseOptimizer
from embbench.backends.torch.row_sums import sum_by_row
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
        self._dim = weights.shape[1]
        self._is_first_step = True

    def step(self, gradients: Sequence[torch.Tensor | None], lookups: torch.Tensor) -> None:
        """There is a gradient for each of the table's leaves."""
        given = [gradient for gradient in gradients if gradient is not None]
        self.optimizer.step(*self._row_gradients(given, lookups))
        self._is_first_step = False

    def regions(self) -> list[Region]:
        return [(self, "_row_gradients", "lookup"), (self.optimizer, "step", "optimizer")]

    def _row_gradients(
        self, gradients: list[torch.Tensor], lookups: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The distinct rows that were looked up, and the float32 gradient of each.

        Adam and weight decay move exactly those rows, whichever rows the gradients list.
        """
        if gradients and all(each.is_sparse and each.sparse_dim() == 1 for each in gradients):
            listed = joined([each._indices()[0] for each in gradients])
            rows, summed = sum_by_row(
                listed, joined([each._values() for each in gradients]).float()
            )
            if torch.equal(listed, lookups.long()) or torch.equal(rows, lookups.unique().long()):
                return rows, summed
        rows = lookups.unique().long()
        summed = torch.zeros(len(rows), self._dim, device=rows.device)
        for dense in map(torch.Tensor.to_dense, gradients):
            summed += dense.index_select(0, rows)
            if self._is_first_step:  # which is never timed
                _check_other_rows(dense, rows)
        return rows, summed


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _check_other_rows(gradient: torch.Tensor, rows: torch.Tensor) -> None:
    """A step reads only some rows of a dense gradient, which must not excuse the others."""
    if stray := int(gradient.any(dim=1).index_fill_(0, rows, False).sum()):
        raise ValueError(
            f"the function's gradient is not zero in {stray:,} rows that were not looked up"
        )
