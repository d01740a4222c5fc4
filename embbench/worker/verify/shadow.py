"""The sampled reference: a float64 copy of a few rows, which takes every step that the kernel does.

Training changes the tables with every call, so a row's right value depends on all the calls before
it. A reference for whole tables would cost far more than the timing. But a row's update depends
only on its own gradients and its own optimizer state, so a sample of rows can be followed exactly
without the rest. The sample is seeded, and holds the rows where kernels tend to go wrong: the
first, the last, the hottest, and some that are unlikely to be looked up. The kernel cannot
tell which they are, since they are only ever read among all the rows that the batches look up.

The copy is used in two ways. `check_rows` compares it with the backend's rows, which shows a
skipped or wrong update. `check_spot` recomputes one bag of a timed call's output (a spot), which
shows a forward pass that read stale rows. Each step widens the tolerance by what rounding may add.
After a comparison passes, the copy takes the backend's values, so the tolerance starts small again.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import pad

from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.gradients import Step
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.optimizer import RowModel
from embbench.worker.verify.row_gradients import RowGradients, RowSet, VisitGradients, row_gradients
from embbench.worker.verify.rows import HiddenRead, row_name
from embbench.worker.verify.spots import Spot, choose_spot
from embbench.worker.verify.tolerance import check_close, sum_tolerance

_MOST_TABLES = 32
_MOST_BATCHES = 8  # that rows are sampled from, and whose outputs are watched
_MOST_DRAWS = 64  # for each table and batch


@dataclass
class _WatchedBag:
    spot: Spot
    slots: torch.Tensor  # of its lookups' rows, in the model
    factors: torch.Tensor  # [lookups, 1]
    # The error at the last check of this bag, and how much of it rounding can explain. Checking the
    # change in error keeps the tolerance tight while rounding adds up in the rows.
    residual: torch.Tensor | float = 0.0
    allowance: torch.Tensor | float = 0.0


class Shadow:
    """The sampled rows. They stay on the host, where many small steps cost less than on a GPU."""

    def __init__(
        self, kernel: LoadedBackend, batches: dict[int, Inputs], elements: int, seed: int
    ) -> None:
        self._kernel = kernel
        self._workload = workload = kernel.workload
        self._features = workload.features_by_table()
        rng = np.random.default_rng(seed)
        tables = sorted(rng.permutation(workload.tables)[:_MOST_TABLES].tolist())
        features = [feature for table in tables for feature in self._features[table]]
        sampled = dict(list(batches.items())[:_MOST_BATCHES])
        chosen = {number: choose_spot(inputs, features, rng) for number, inputs in sampled.items()}
        self.spots = {number: spot for number, spot in chosen.items() if spot}
        self._width = max(workload.dim[table] for table in tables)
        draws = elements // (self._width * len(features) * (len(sampled) + 1))
        self._rows = {
            table: RowSet(self._sample(table, list(sampled.values()), min(draws, _MOST_DRAWS), rng))
            for table in tables
        }
        # Of every table, so that none is known to go unchecked.
        self._reads = [self._hidden_read(table, batches) for table in range(workload.tables)]
        self._names = [(table, row) for table in tables for row in self._rows[table].rows.tolist()]
        first = [kernel.tables.exact_rows(table, rows.rows) for table, rows in self._rows.items()]
        self._dims = torch.tensor([[workload.dim[table]] for table, _ in self._names])
        self._model = RowModel(workload, self._stacked(first), self._dims)
        self._slot_of = {name: slot for slot, name in enumerate(self._names)}
        self._bags = {number: _watched(spot, self._slot_of) for number, spot in self.spots.items()}

    @property
    def steps(self) -> int:
        return self._model.steps

    def row_if_held(self, feature: int, row: int) -> int:
        """The row, or -1 if the sample lacks it."""
        return row if (self._workload.feature_tables[feature], row) in self._slot_of else -1

    def _sample(
        self, table: int, batches: list[Inputs], draws: int, rng: np.random.Generator
    ) -> torch.Tensor:
        """The first, the last and the hottest row; random lookups; and rows that none touches."""
        last_row = self._workload.rows[table] - 1
        rows = [np.array([0, last_row, *rng.integers(last_row + 1, size=2)])]
        for number, inputs in enumerate(batches):
            for feature in filter(inputs.lookups, self._features[table]):
                own = inputs.host.indices[inputs.span(feature)]
                rows.append(own[[0, -1, *rng.integers(len(own), size=draws)]])
                if number == 0:
                    rows.append(last_row - rows[-1])  # as the crafted batch has them
                    values, counts = np.unique(own[:1024], return_counts=True)
                    rows.append(values[[counts.argmax()]])
        for spot in self.spots.values():
            if spot.table == table:
                rows.append(spot.inputs.host.indices[spot.lookups])
        return batches[0].tensor(np.unique(np.concatenate(rows)))

    def _hidden_read(self, table: int, batches: dict[int, Inputs]) -> HiddenRead:
        wanted = self._rows[table].rows.tolist() if table in self._rows else []
        looked_up = [
            inputs.host.indices[inputs.span(feature)]
            for inputs in batches.values()
            for feature in self._features[table]
        ]
        return HiddenRead(self._kernel, table, np.array(wanted, dtype=np.int64), looked_up)

    def _stacked(self, by_table: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([pad(rows, (0, self._width - rows.shape[1])) for rows in by_table]).cpu()

    def gradients(self, step: Step) -> RowGradients:
        each = [row_gradients(step, self._features[t], rows) for t, rows in self._rows.items()]
        return RowGradients(
            self._stacked([part.sums for part in each]),
            torch.cat([part.noise for part in each]).cpu(),
            torch.cat([part.touched for part in each]).cpu(),
        )

    def visit_gradients(self, step: Step) -> VisitGradients:
        tables = [(self._features[table], rows) for table, rows in self._rows.items()]
        return VisitGradients(step, tables, self._dims)

    def step(self, gradients: RowGradients) -> None:
        self._model.step(gradients)

    def first_step(self, step: Step) -> Step:
        """Take the first step with each allowed epsilon, keep the one nearest to the backend's
        rows, and return the step with that epsilon.
        """
        gradients, epsilons = self.gradients(step), self._model.epsilons()
        if len(epsilons) == 1:
            self._model.step(gradients)
            return step
        actual, models = self._present_rows(), {epsilon: copy(self._model) for epsilon in epsilons}
        for epsilon, model in models.items():
            model.step(gradients, epsilon=epsilon)
        epsilon = min(models, key=lambda value: float((models[value].weights - actual).abs().sum()))
        self._model = models[epsilon]
        return replace(step, epsilon=epsilon)

    def _present_rows(self) -> torch.Tensor:
        values = [read.values() for read in self._reads]
        return self._stacked([values[table] for table in self._rows])

    def check_spot(self, number: int, kept: torch.Tensor) -> None:
        """A timed training forward must have read the rows as all earlier steps left them."""
        bag, dim = self._bags[number], len(kept)
        rows = self._model.weights[bag.slots, :dim]
        drift = self._model.drift[bag.slots, :dim]
        terms, sizes = rows * bag.factors, bag.factors.abs()
        expected = terms.sum(dim=0, keepdim=True)
        drifted = (drift * sizes).sum(dim=0, keepdim=True)
        largest_term = ((rows.abs() + drift + 1) * sizes).max()
        length = rows.new_tensor(len(rows))
        rounding = sum_tolerance(self._workload, expected.abs() + drifted, length, largest_term)
        actual = kept.to("cpu", torch.float64).unsqueeze(0)
        tolerance = rounding + drifted + bag.allowance
        check_close(
            self._workload, actual, expected + bag.residual, tolerance, lambda _: bag.spot.name()
        )
        bag.residual, bag.allowance = actual - expected, rounding - drifted

    def check_rows(self) -> None:
        """Compare the backend's rows with the model's, and go on from the backend's."""
        actual, model = self._present_rows(), self._model
        check_close(
            self._workload,
            actual,
            model.weights,
            model.tolerance,
            lambda slot: row_name(self._workload, *self._names[slot]),
        )
        model.restart_from(actual)
        for bag in self._bags.values():
            bag.residual = bag.allowance = 0.0


def _watched(spot: Spot, slot_of: dict[tuple[int, int], int]) -> _WatchedBag:
    inputs = spot.inputs
    slots = [slot_of[spot.table, row] for row in inputs.host.indices[spot.lookups].tolist()]
    positions = torch.arange(spot.lookups.start, spot.lookups.stop, device=inputs.device)
    factors = inputs.factors(positions, torch.full_like(positions, len(slots)))
    return _WatchedBag(spot, torch.tensor(slots), factors.cpu().unsqueeze(1))
