"""FBGEMM's optimizer steps in plain PyTorch, applied only to the rows that were looked up."""

import torch

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from embbench.backends.tables import gather_rows
from embbench.workload.spec import Workload


class SparseOptimizer:
    def __init__(self, workload: Workload, weights: torch.Tensor) -> None:
        self._name = name = workload.optimizer
        self._decay, self._decay_mode = workload.weight_decay, workload.weight_decay_mode
        self._weights = weights
        self._steps = 0
        moments = {"sgd": 0, "rowwise-adagrad": 1, "adagrad": 1, "adam": 2}[name]
        columns = 1 if name == "rowwise-adagrad" else weights.shape[1]
        self._state = torch.zeros(moments, len(weights), columns, device=weights.device).unbind()

    def step(self, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        """`gradient` has each row's float32 sum, and is overwritten. A row that is listed several
        times has its whole sum each time, and takes one step.
        """
        self._steps += 1
        moved = gather_rows(self._weights, rows).float()
        if self._decay and self._decay_mode == "l2":
            gradient.add_(moved, alpha=self._decay)
        elif self._decay:
            moved.mul_(1 - LEARNING_RATE * self._decay)
        if self._name == "rowwise-adagrad":
            gradient = self._rowwise_adagrad(rows, gradient)
        elif self._name == "adagrad":
            gradient = self._adagrad(rows, gradient)
        elif self._name == "adam":
            gradient = self._adam(rows, gradient)
        moved.sub_(gradient, alpha=LEARNING_RATE)
        self._weights.index_copy_(0, rows, moved.to(self._weights.dtype))

    def _rowwise_adagrad(self, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        squares = (
            self._state[0].index_select(0, rows).addcmul_(norms, norms, value=1 / gradient.shape[1])
        )
        self._state[0].index_copy_(0, rows, squares)
        return gradient.div_(squares.sqrt_().add_(EPSILON))

    def _adagrad(self, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        squares = gather_rows(self._state[0], rows).addcmul_(gradient, gradient)
        self._state[0].index_copy_(0, rows, squares)
        return gradient.div_(squares.sqrt_().add_(EPSILON))

    def _adam(self, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        beta1, beta2 = ADAM_BETAS
        first = gather_rows(self._state[0], rows).lerp_(gradient, 1 - beta1)
        second = gather_rows(self._state[1], rows).lerp_(gradient.square_(), 1 - beta2)
        self._state[0].index_copy_(0, rows, first)
        self._state[1].index_copy_(0, rows, second)
        divisor = second.div_(1 - beta2**self._steps).sqrt_().add_(EPSILON)
        return first.div_(1 - beta1**self._steps).div_(divisor)
