"""What a right kernel computes, in float64, with a bound on how far from that it may be.

Training changes the tables with every call, so a row's right value depends on all the calls before
it, and a copy of whole tables would cost far more than the timing. But a row's update depends only
on its own gradients and optimizer state. So a `Reference` follows any set of rows exactly without
the rest: a piece of a table through a few steps, or a small sample through all of them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.inputs import Step, piece_size
from embbench.worker.verify.mistakes import Comparison, Trait
from embbench.worker.verify.tolerance import ULP, gradient_error, sum_tolerance
from embbench.workload.spec import Workload

RowSource = Callable[[int, torch.Tensor], torch.Tensor]  # some rows of a table
Expected = tuple[torch.Tensor, torch.Tensor]  # values, and the tolerance of each

# FBGEMM adds epsilon after Adam's bias correction, and torch's SparseAdam before, which makes it
# this large in the first step. Only a gradient near epsilon tells them apart, and both are right.
ADAM_EPSILONS = (EPSILON, EPSILON / math.sqrt(1 - ADAM_BETAS[1]))
# FBGEMM works out 1 - beta2^t in fp32, where the subtraction leaves only four good digits.
_ADAM_BIAS_ERROR = 3e-4


def expected_bags(
    workload: Workload,
    rows_of: RowSource,
    table: int,
    indices: torch.Tensor,
    weights: torch.Tensor | None,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> Expected:
    """The pooled rows of the bags that have these starts and lengths in `indices`."""
    dim, device = workload.dim[table], indices.device
    ends = lengths.cumsum(0)  # if these bags' lookups were put one after another
    shifts = starts + lengths - ends
    sums = torch.zeros(len(lengths), dim, dtype=torch.float64, device=device)
    largest_term = sums.new_ones(len(lengths))
    lookups, size = int(ends[-1]), piece_size(device, dim)
    for first in range(0, lookups, size):
        places = torch.arange(first, min(first + size, lookups), device=device)
        slots = torch.searchsorted(ends, places, right=True)
        positions = places + shifts.index_select(0, slots)
        rows = rows_of(table, indices.index_select(0, positions).long()).double()
        if weights is not None:
            factors = weights.detach().index_select(0, positions).double()
            largest_term.scatter_reduce_(0, slots, factors.abs(), "amax")
            rows = rows * factors.unsqueeze(1)
        largest_term.scatter_reduce_(0, slots, rows.abs().amax(dim=1), "amax")
        sums.index_add_(0, slots, rows)
    counts = lengths.double().unsqueeze(1)
    tolerance = sum_tolerance(workload, sums, counts, largest_term.unsqueeze(1))
    divisor = counts.clamp(min=1) if workload.pooling == "mean" else 1
    return sums / divisor, tolerance / divisor


def expected_weight_gradients(
    step: Step, rows_of: RowSource, table: int, positions: torch.Tensor
) -> Expected:
    """For each lookup, the dot product of its row, before the update, and its bag's gradient."""
    inputs, workload = step.inputs, step.inputs.workload
    bags, dim = inputs.bags_at(positions), workload.dim[table]
    terms = step.clipped(bags, dim) * rows_of(table, inputs.batch.indices[positions].long())
    if workload.pooling == "mean":
        terms /= inputs.bounds(bags)[1].unsqueeze(1)
    values, largest = terms.sum(dim=1, keepdim=True), terms.abs().amax(dim=1, keepdim=True)
    tolerance = sum_tolerance(workload, values, terms.new_tensor(dim), 2 * largest + 1e-3)
    # A kernel may divide or clip the gradient in its own type, which rounds every term.
    if workload.pooling == "mean" or workload.max_gradient:
        tolerance += ULP[workload.output_dtype] * terms.abs().sum(dim=1, keepdim=True)
    return values, tolerance


@dataclass(frozen=True)
class Shares:
    """How a batch's gradient reaches a reference's rows. It holds for every visit to the batch."""

    # Some bags, and a sparse [rows, bags] matrix of how much of each one's gradient a row gets.
    pieces: Iterable[tuple[torch.Tensor, torch.Tensor]]
    # These are [rows, 1], and are complete once the pieces have been read.
    lookups: torch.Tensor
    noise: torch.Tensor  # what rounding may add to a row's gradient


class Reference:
    """Some rows, which are stepped as the backend's should be.

    `weights` has them table after table, the narrower ones padded with zeros. Each step widens
    `tolerance` by what rounding may add.
    """

    def __init__(
        self, kernel: LoadedBackend, rows: Mapping[int, torch.Tensor], device: torch.device
    ) -> None:
        """`rows` are by table, distinct and in rising order. Their values are kept on `device`."""
        self._workload = workload = kernel.workload
        self._features = kernel.features_by_table
        self._rows = rows
        self._device = device
        self._width = max(workload.dim[table] for table in rows)
        # The table and the row in each slot of `weights`.
        tables = [torch.full_like(ids, table) for table, ids in rows.items()]
        self.tables, self.ids = (torch.cat(each).to(device) for each in (tables, [*rows.values()]))
        self._dims = self.ids.new_tensor(workload.dim)[self.tables, None]
        self._is_column = torch.arange(self._width, device=device) < self._dims
        self.restart_from(self.read(kernel.tables.exact_rows))
        self.steps = 0
        is_l2 = workload.weight_decay_mode == "l2"
        self._l2_decay = workload.weight_decay if is_l2 else 0.0
        self._decoupled_decay = 0.0 if is_l2 else workload.weight_decay
        zeros = self.weights.new_zeros(len(self.weights), 1)
        self._first = self._second = self._noise = self._decay_noise = zeros

    def read(self, rows_of: RowSource) -> torch.Tensor:
        """The same rows from another source, laid out like `weights`."""
        parts = (rows_of(table, rows) for table, rows in self._rows.items())
        padded = [pad(part, (0, self._width - part.shape[1])) for part in parts]
        return torch.cat(padded).to(self._device, torch.float64)

    def restart_from(self, weights: torch.Tensor) -> None:
        """Go on from the backend's rows. The optimizer's state stays, with its noise."""
        self.weights = self._at_start = weights
        # The drift is how far each value's error may have moved in all. It is the tolerance, unless
        # weight decay has shrunk earlier errors.
        self.tolerance = self.drift = torch.zeros_like(weights)

    def shares(self, step: Step, *, is_reused: bool = False) -> Shares:
        """Scans the batch for these rows' lookups. For one use, it goes a piece at a time."""
        inputs, count = step.inputs, len(self.ids)
        found: Iterable[torch.Tensor] = self._lookups(step)
        if is_reused and (found := list(found)):  # so that a piece can span tables
            found = [torch.cat(found, dim=1)]
        counts, noise = torch.zeros(2, count, dtype=torch.float64, device=inputs.device)

        def share(lookups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            positions, slots = lookups
            bags, factors = inputs.bags_at(positions), noise.new_ones(len(slots))
            lengths = inputs.bounds(bags)[1]
            counts.index_add_(0, slots, factors)
            if inputs.batch.per_sample_weights is not None:
                factors *= inputs.batch.per_sample_weights.detach()[positions]
            if self._workload.pooling == "mean":
                factors /= lengths
            error = step.largest(bags) * gradient_error(self._workload, lengths)
            noise.index_add_(0, slots, factors.abs() * error)
            bags, columns = bags.unique_consecutive(return_inverse=True)
            matrix = torch.sparse_coo_tensor(
                torch.stack([slots, columns]), factors, (count, len(bags)), check_invariants=False
            )
            return bags, matrix.coalesce().clone() if is_reused else matrix

        size = piece_size(inputs.device, self._width)
        pieces = (share(piece) for each in found for piece in each.split(size, 1) if piece.numel())
        return Shares(list(pieces) if is_reused else pieces, counts[:, None], noise[:, None])

    def _lookups(self, step: Step) -> Iterator[torch.Tensor]:
        """[2, lookups] tensors: where in the indices these rows are, and their slots."""
        first_slot = 0
        for table, rows in self._rows.items():
            first, last, count = int(rows[0]), int(rows[-1]), len(rows)
            # A hash table by the low bits. Where it spans all the rows, no two of them collide.
            mask = 2 ** min(last - first, 64 * count).bit_length() - 1
            hashed = rows.new_full((mask + 1,), -1, dtype=torch.int32)
            hashed[rows & mask] = torch.arange(count, dtype=torch.int32, device=rows.device)
            for positions, piece in step.lookups(self._features[table]):
                ids = piece.long()
                slots = hashed.index_select(0, ids & mask)
                places = ((slots >= 0) & (ids >= first) & (ids <= last)).nonzero().squeeze(1)
                if last - first <= mask:
                    slots = slots.index_select(0, places).long()
                else:
                    candidates = ids.index_select(0, places)
                    slots = torch.searchsorted(rows, candidates)
                    matches = rows.index_select(0, slots) == candidates
                    places, slots = places[matches], slots[matches]
                yield torch.stack([positions.index_select(0, places), slots + first_slot])
            first_slot += count

    def step(self, step: Step, shares: Shares | None = None) -> None:
        shares = shares or self.shares(step)
        self.steps += 1
        sums = torch.zeros_like(self.weights, device=step.inputs.device)
        for bags, matrix in shares.pieces:
            sums.addmm_(matrix, step.clipped(bags, self._width))
        sums, lookups, noise = (
            each.to(self._device) for each in (sums, shares.lookups, shares.noise)
        )
        if lookups.any():
            self._update(sums.mul_(self._is_column), noise, lookups > 0, step.epsilon)

    def expect_bag(
        self, slots: torch.Tensor, factors: torch.Tensor, dim: int
    ) -> tuple[torch.Tensor, ...]:
        """A bag of these rows as they are now: its pooled values, what the pooling may round, and
        how far the rows' drift may move it. `factors` is [1, lookups].
        """
        rows, drift, sizes = self.weights[slots, :dim], self.drift[slots, :dim], factors.abs()
        pooled, drifted = factors @ rows, sizes @ drift
        largest_term = ((rows.abs() + drift + 1) * sizes.T).max()
        length = rows.new_tensor(len(rows))
        rounding = sum_tolerance(self._workload, pooled.abs() + drifted, length, largest_term)
        return pooled, rounding, drifted

    def beside(self, actual: torch.Tensor, steps: Collection[Step] = ()) -> Comparison:
        """`actual` has the backend's rows. Given all `steps`, a reason counts the rows' lookups."""

        def traits() -> dict[Trait, torch.Tensor]:
            is_right_way = (actual - self._at_start) * (self.weights - self._at_start) > 0
            is_right = (actual - self.weights).abs() <= self.tolerance
            table_rows = self.ids.new_tensor(self._workload.rows)[self.tables]
            traits = {
                Trait.NOT_UPDATED: (actual == self._at_start).all(dim=1),
                Trait.WRONG_AMOUNT: (is_right_way | is_right).all(dim=1),
            }
            if steps:
                each = (self.shares(replace(step, probes=None), is_reused=True) for step in steps)
                most = torch.stack([shares.lookups for shares in each]).amax(dim=0)
                traits |= {Trait.NEVER_LOOKED_UP: most == 0, Trait.REPEATED: most > 1}
            else:  # only a row that no step has touched is allowed no rounding at all
                traits[Trait.UNTOUCHED] = ~self.tolerance.any(dim=1)
            return traits | {Trait.LAST_ROW: self.ids == table_rows - 1}

        places = {"table": self.tables, "row": self.ids}
        return Comparison(
            actual, self.weights, self.tolerance, lambda: places, traits, "checked row"
        )

    def _update(
        self, sums: torch.Tensor, noise: torch.Tensor, touched: torch.Tensor, epsilon: float
    ) -> None:
        is_sgd = self._workload.optimizer == "sgd"
        if self._l2_decay:
            sums = sums + self._l2_decay * self.weights * touched
        numerator, divisor, state_error = self._quotient(sums, noise, touched, epsilon)
        direction = numerator / divisor * touched
        size = direction.abs()
        if self._decoupled_decay:
            direction = direction + self._decoupled_decay * self.weights * touched
        self.weights = self.weights - LEARNING_RATE * direction
        from_gradient = self._noise / divisor * (2 if is_sgd else 2 + size)
        from_state = size * state_error
        if self._l2_decay:  # which puts the rows, with their error, into the state
            added = self._l2_decay * self.tolerance.amax(dim=1, keepdim=True) * touched
            self._decay_noise = torch.hypot(self._decay_noise, added)
            from_state += size * (self._decay_noise / divisor).clamp(max=1)
        # A whole unit in the last place, since FBGEMM rounds stochastically. A kernel may round the
        # step too, before it takes it from the row. A row that only decays is spared the allowance
        # for the step's arithmetic, so that a small decay shows.
        relative = ULP[self._workload.weights_dtype] + ULP["fp32"] * (2 + 62 * size.sign())
        rounding = (self.weights.abs() + size + self.tolerance + 1) * relative
        error = (rounding + LEARNING_RATE * (from_gradient + from_state)) * touched
        if not self._workload.weight_decay:
            self.tolerance = self.drift = self.tolerance + error
            return
        # Decay takes this share off a row, and so off its error.
        decay = self._decoupled_decay + self._l2_decay / divisor
        share = touched.double() * LEARNING_RATE * decay
        self.drift = self.drift + share * self.tolerance + error
        self.tolerance = (1 - share).abs() * self.tolerance + error

    def _quotient(
        self, sums: torch.Tensor, noise: torch.Tensor, touched: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor | float, float]:
        """Updates the optimizer's state, and the noise that it remembers. Returns the step's
        numerator and divisor, and the relative error of a state that was accumulated in fp32.
        """
        optimizer, state_error = self._workload.optimizer, self.steps * ULP["fp32"]
        if optimizer == "sgd":
            self._noise = noise
            return sums, 1.0, 0.0
        squares = sums.square()
        if optimizer == "adam":
            beta1, beta2 = ADAM_BETAS
            self._noise = torch.maximum(self._noise, noise)
            self._first = self._first + (1 - beta1) * (sums - self._first) * touched
            self._second = self._second + (1 - beta2) * (squares - self._second) * touched
            divisor = (self._second / (1 - beta2**self.steps)).sqrt() + epsilon
            return self._first / (1 - beta1**self.steps), divisor, state_error + _ADAM_BIAS_ERROR
        self._noise = torch.hypot(self._noise, noise)
        if optimizer == "rowwise-adagrad":
            squares = squares.sum(dim=1, keepdim=True) / self._dims
        self._second = self._second + squares
        return sums, self._second.sqrt() + epsilon, state_error
