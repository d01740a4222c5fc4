"""Turns the gradient that autograd gives a table, sparse or dense, into an optimizer step."""

from collections.abc import Sequence

import torch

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


class TrainedTable:
    def __init__(self, workload: Workload, weights: torch.Tensor) -> None:
        self.leaf = weights.detach().requires_grad_()  # the same memory, for the function to read
        self.optimizer = SparseOptimizer(workload, weights)
        self._unchecked: tuple[torch.Tensor, torch.Tensor] | None = None

    def forget_gradient(self) -> None:
        self._unchecked = None

    def row_gradients(
        self, gradient: torch.Tensor | None, lookups: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The distinct rows that were looked up, and the float32 gradient of each.

        Adam and weight decay move exactly those rows, whichever rows the gradient lists.
        """
        if gradient is None:
            rows = lookups.unique().long()
            return rows, torch.zeros(len(rows), self.leaf.shape[1], device=rows.device)
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            listed = gradient._indices()[0]
            rows, summed = sum_by_row(listed, gradient._values().float())
            if torch.equal(listed, lookups.long()) or torch.equal(rows, lookups.unique().long()):
                return rows, summed
        rows, dense = lookups.unique().long(), gradient.to_dense()
        self._unchecked = (rows, dense)
        return rows, dense.index_select(0, rows).float()

    def check_other_rows(self) -> None:
        """The step reads only some rows of a dense gradient, which must not excuse the others."""
        if self._unchecked is None:
            return
        (rows, dense), self._unchecked = self._unchecked, None
        if stray := int(dense.any(dim=1).index_fill_(0, rows, False).sum()):
            raise ValueError(
                f"the function's gradient is not zero in {stray:,} rows that were not looked up"
            )
