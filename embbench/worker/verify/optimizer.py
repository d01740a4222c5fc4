"""The optimizers in float64, with a bound on how far a right kernel's rows can be from these."""

import math

import torch

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from embbench.worker.verify.gradients import RowGradients
from embbench.worker.verify.tolerance import ULP
from embbench.workload.spec import Workload

# FBGEMM works out 1 - beta2^t in fp32, where the subtraction leaves only four good digits.
_ADAM_BIAS_ERROR = 3e-4


class RowModel:
    """Rows that are stepped as the backend's should be. Narrower rows are padded with zeros."""

    def __init__(self, workload: Workload, weights: torch.Tensor, dims: torch.Tensor | int) -> None:
        self.weights = weights
        self.tolerance = torch.zeros_like(weights)
        self.steps = 0
        self._optimizer = workload.optimizer
        self._dims = dims
        # A whole unit in the last place, since FBGEMM rounds stochastically.
        self._rounding = ULP[workload.weights_dtype] + 64 * ULP["fp32"]
        self._first = self._second = self._noise = weights.new_zeros(len(weights), 1)

    def restart_from(self, weights: torch.Tensor) -> None:
        """Go on from the backend's rows. The optimizer's state does not depend on them."""
        self.weights = weights
        self.tolerance = torch.zeros_like(weights)

    def epsilons(self) -> list[float]:
        """What epsilon may amount to in the first step.

        FBGEMM adds it after Adam's bias correction, and torch's SparseAdam before. Only a gradient
        near epsilon tells them apart, and both are right.
        """
        if self._optimizer != "adam":
            return [EPSILON]
        return [EPSILON, EPSILON / math.sqrt(1 - ADAM_BETAS[1])]

    def step(self, gradients: RowGradients, sign: int = 1, epsilon: float = EPSILON) -> None:
        self.steps += 1
        numerator, divisor = self._quotient(sign * gradients.sums, gradients, epsilon)
        direction = numerator / divisor * gradients.touched
        self.weights = self.weights - LEARNING_RATE * direction
        size = direction.abs()
        from_gradient = self._noise / divisor * (2 if self._optimizer == "sgd" else 2 + size)
        from_state = size * self._state_error()
        # A kernel may round the step too, before it takes it from the row.
        rounding = (self.weights.abs() + size + self.tolerance + 1) * self._rounding
        error = rounding + LEARNING_RATE * (from_gradient + from_state)
        self.tolerance = self.tolerance + error * gradients.touched

    def _quotient(
        self, sums: torch.Tensor, gradients: RowGradients, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Updates the state, and the noise that the state remembers."""
        if self._optimizer == "sgd":
            self._noise = gradients.noise
            return sums, 1.0
        if self._optimizer == "adam":
            self._noise = torch.maximum(self._noise, gradients.noise)
            first, root = self._adam(sums, gradients.touched)
            return first, root + epsilon
        self._noise = torch.hypot(self._noise, gradients.noise)
        squares = sums.square()
        if self._optimizer == "rowwise-adagrad":
            squares = squares.sum(dim=1, keepdim=True) / self._dims
        self._second = self._second + squares
        return sums, self._second.sqrt() + epsilon

    def _adam(self, sums: torch.Tensor, touched: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        beta1, beta2 = ADAM_BETAS
        self._first = self._first + (1 - beta1) * (sums - self._first) * touched
        self._second = self._second + (1 - beta2) * (sums.square() - self._second) * touched
        root = (self._second / (1 - beta2**self.steps)).sqrt()
        return self._first / (1 - beta1**self.steps), root

    def _state_error(self) -> float:
        """The relative error of an optimizer state that has been accumulated in fp32."""
        if self._optimizer == "sgd":
            return 0.0
        return self.steps * ULP["fp32"] + (_ADAM_BIAS_ERROR if self._optimizer == "adam" else 0)
