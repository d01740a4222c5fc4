"""The optimizers in float64, with a bound on how far a right kernel's rows can be from these."""

import math

import torch

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from embbench.worker.verify.row_gradients import RowGradients
from embbench.worker.verify.tolerance import ULP
from embbench.workload.spec import Workload

# FBGEMM works out 1 - beta2^t in fp32, where the subtraction leaves only four good digits.
_ADAM_BIAS_ERROR = 3e-4


class RowModel:
    """Rows that are stepped as the backend's should be. Narrower rows are padded with zeros."""

    def __init__(self, workload: Workload, weights: torch.Tensor, dims: torch.Tensor | int) -> None:
        self.restart_from(weights)
        self.steps = 0
        is_l2 = workload.weight_decay_mode == "l2"
        self._l2_decay = workload.weight_decay if is_l2 else 0.0
        self._decoupled_decay = 0.0 if is_l2 else workload.weight_decay
        self._optimizer = workload.optimizer
        self._dims = dims
        # A whole unit in the last place, since FBGEMM rounds stochastically.
        self._rounding = ULP[workload.weights_dtype] + 2 * ULP["fp32"]
        self._first = self._second = self._noise = weights.new_zeros(len(weights), 1)
        self._decay_noise = self._noise

    def restart_from(self, weights: torch.Tensor) -> None:
        """Go on from the backend's rows. The optimizer's state stays, with its noise."""
        self.weights = weights
        self.tolerance = torch.zeros_like(weights)
        # How far each value's error may have moved in all. It is the tolerance, unless weight decay
        # has shrunk earlier errors.
        self.drift = self.tolerance

    def epsilons(self) -> list[float]:
        """What epsilon may amount to in the first step.

        FBGEMM adds it after Adam's bias correction, and torch's SparseAdam before. Only a gradient
        near epsilon tells them apart, and both are right.
        """
        if self._optimizer != "adam":
            return [EPSILON]
        return [EPSILON, EPSILON / math.sqrt(1 - ADAM_BETAS[1])]

    def step(self, gradients: RowGradients, epsilon: float = EPSILON) -> None:
        self.steps += 1
        sums, touched = gradients.sums, gradients.touched
        if self._l2_decay:
            sums = sums + self._l2_decay * self.weights * touched
        numerator, divisor = self._quotient(sums, gradients, epsilon)
        direction = numerator / divisor * touched
        size = direction.abs()
        if self._decoupled_decay:
            direction = direction + self._decoupled_decay * self.weights * touched
        self.weights = self.weights - LEARNING_RATE * direction
        from_gradient = self._noise / divisor * (2 if self._optimizer == "sgd" else 2 + size)
        from_state = size * (self._state_error() + self._l2_state_error(touched, divisor))
        # A kernel may round the step too, before it takes it from the row. A row that only decays
        # is spared the allowance for the step's arithmetic, so that a small decay shows.
        relative = self._rounding + 62 * ULP["fp32"] * size.sign()
        rounding = (self.weights.abs() + size + self.tolerance + 1) * relative
        error = (rounding + LEARNING_RATE * (from_gradient + from_state)) * touched
        if not (self._l2_decay or self._decoupled_decay):
            self.tolerance = self.drift = self.tolerance + error
            return
        # Decay takes this share off a row, and so off its error.
        share = (
            touched.double() * LEARNING_RATE * (self._decoupled_decay + self._l2_decay / divisor)
        )
        self.drift = self.drift + share * self.tolerance + error
        self.tolerance = (1 - share).abs() * self.tolerance + error

    def _l2_state_error(
        self, touched: torch.Tensor, divisor: torch.Tensor | float
    ) -> torch.Tensor | float:
        """L2 decay puts the rows, with their error, into the state. Its relative error."""
        if not self._l2_decay:
            return 0.0
        added = self._l2_decay * self.tolerance.amax(dim=1, keepdim=True) * touched
        self._decay_noise = torch.hypot(self._decay_noise, added)
        return (self._decay_noise / divisor).clamp(max=1)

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
