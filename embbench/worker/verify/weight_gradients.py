"""Checks the gradient of the per-sample weights."""

from dataclasses import dataclass

import numpy as np
import torch

from embbench.worker.verify.gradients import Step
from embbench.worker.verify.inputs import piece_elements, pieces
from embbench.worker.verify.outputs import RowSource, bag_name, sample_of
from embbench.worker.verify.tolerance import ULP, WrongResultError, check_close, sum_tolerance


@dataclass(frozen=True)
class WeightGradients:
    """For some lookups, the dot product of the row, before its update, and its bag's gradient."""

    step: Step
    positions: torch.Tensor
    values: torch.Tensor  # [lookups, 1]
    tolerance: torch.Tensor

    def check(self, actual: object) -> None:
        lookups = len(self.step.inputs.batch.indices)
        if not isinstance(actual, torch.Tensor) or actual.shape != (lookups,):
            raise WrongResultError(f"read_weight_gradients did not return a [{lookups}] tensor")
        check_close(
            self.step.inputs.workload,
            actual.detach().to(self.values.device)[self.positions].double().unsqueeze(1),
            self.values,
            self.tolerance,
            self._name,
        )

    def _name(self, slot: int) -> str:
        inputs, position = self.step.inputs, int(self.positions[slot])
        feature = int(np.searchsorted(inputs.host.index_starts, position, side="right")) - 1
        bag = bag_name(inputs, feature, inputs.bag_at(feature, position))
        return f"the gradient of weight {position}, in {bag}"


def expected_weight_gradients(
    step: Step, rows_of: RowSource, share: float, seed: int
) -> WeightGradients:
    inputs, workload, rng = step.inputs, step.inputs.workload, np.random.default_rng(seed)
    parts = []
    for feature, table in enumerate(workload.feature_tables):
        count, dim = inputs.lookups(feature), workload.dim[table]
        chosen = sample_of(count, share, rng) if share < 1 else np.arange(count)
        for piece in pieces(0, len(chosen), max(1, piece_elements(inputs.device) // dim)):
            positions = inputs.tensor(chosen[piece] + inputs.span(feature).start)
            bags, lengths = inputs.bags_at(feature, positions)
            terms = step.clip(step.pattern.rows(inputs.output_starts(feature, bags), dim))
            terms *= rows_of(table, inputs.batch.indices[positions].long())
            if workload.pooling == "mean":
                terms /= lengths.unsqueeze(1)
            values, largest = terms.sum(dim=1, keepdim=True), terms.abs().amax(dim=1, keepdim=True)
            tolerance = sum_tolerance(workload, values, terms.new_tensor(dim), 2 * largest + 1e-3)
            # A kernel may divide or clip the gradient in its own type, which rounds every term.
            if workload.pooling == "mean" or workload.max_gradient:
                tolerance += ULP[workload.output_dtype] * terms.abs().sum(dim=1, keepdim=True)
            parts.append((positions, values, tolerance))
    return WeightGradients(step, *map(torch.cat, zip(*parts, strict=True)))
