"""What a right kernel computes, in float64, with a bound on how far from that it may be.

Training changes the tables with every call, so a row's right value depends on all the calls before
it, and a copy of whole tables would cost far more than the timing. But a row's update depends only
on its own gradients and optimizer state. So a `Reference` follows any set of rows exactly without
the rest: a piece of a table through a few steps, or a small sample through all of them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from embbench.worker.kernel import Inputs, LoadedBackend
from embbench.worker.verify.inputs import Step, counted_out, piece_size
from embbench.worker.verify.mistakes import Cause, Comparison, Guesses, Trait
from embbench.worker.verify.tolerance import (
    LARGEST_FP16,
    ULP,
    gradient_error,
    sum_tolerance,
)
from embbench.workload.spec import OPTIMIZERS, Workload

RowSource = Callable[[int, torch.Tensor], torch.Tensor]  # some rows of a table
Expected = tuple[torch.Tensor, torch.Tensor]  # values, and the tolerance of each

# FBGEMM adds epsilon after Adam's bias correction, and torch's SparseAdam before, which makes it
# this large in the first step. Only a gradient near epsilon tells them apart, and both are right.
ADAM_EPSILONS = (EPSILON, EPSILON / math.sqrt(1 - ADAM_BETAS[1]))
# FBGEMM works out 1 - beta2^t in fp32, where the subtraction leaves only four good digits.
_ADAM_BIAS_ERROR = 3e-4
# What a wrong kernel may be following instead of the workload.
_OTHER_SETTINGS: dict[str, dict[str, Any]] = {
    "sum pooling": {"pooling": "sum"},
    "mean pooling": {"pooling": "mean"},
    "no per-sample weights": {"weighted": False},
    "no clipping": {"max_gradient": 0},
    "no weight decay": {"weight_decay": 0},
    "decoupled weight decay": {"weight_decay_mode": "decouple"},
    "L2 weight decay": {"weight_decay_mode": "l2"},
    **{f"the optimizer {name}": {"optimizer": name} for name in sorted(OPTIMIZERS)},
}
_MOST_KEPT_LOOKUPS = 2**22
_LONGEST_GUESSED_BAG = 2**14
_MOST_GUESSED_TABLES = 32


def expected_bags(
    kernel: LoadedBackend,
    rows_of: RowSource,
    table: int,
    indices: torch.Tensor,
    weights: torch.Tensor | None,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> Expected:
    """The pooled rows of the bags that have these starts and lengths in `indices`."""
    dim, device = kernel.workload.dim[table], indices.device
    ends = lengths.cumsum(0)  # if these bags' lookups were put one after another
    shifts = starts + lengths - ends
    sums = torch.zeros(len(lengths), dim, dtype=torch.float64, device=device)
    largest_term = sums.new_ones(len(lengths))
    for places in counted_out(0, int(ends[-1]), piece_size(device, dim), device):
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
    tolerance = sum_tolerance(kernel, "forward", sums, counts, largest_term.unsqueeze(1))
    divisor = counts.clamp(min=1) if kernel.workload.pooling == "mean" else 1
    return sums / divisor, tolerance / divisor


def mistaken_bags(inputs: Inputs, rows_of: RowSource, table: int, bag: torch.Tensor) -> Guesses:
    """What the usual mistakes make of one bag."""
    workload, batch = inputs.workload, inputs.batch
    start, length = map(int, inputs.bounds(bag))
    if length > _LONGEST_GUESSED_BAG or not len(batch.indices):
        return {}
    # With the lookup that follows the bag.
    positions = inputs.tensor(range(start, start + length + 1)) % len(batch.indices)
    ids, weights = batch.indices[positions].long(), batch.per_sample_weights

    def terms_of(table: int, shift: int = 0) -> torch.Tensor:
        rows = rows_of(table, (ids + shift) % workload.rows[table]).double()
        return rows if weights is None else rows * weights.detach()[positions, None]

    terms, following = terms_of(table).split([length, 1])
    total, dim = terms.sum(dim=0, keepdim=True), workload.dim[table]
    alike = [other for other in range(workload.tables) if workload.dim[other] == dim]
    elsewhere = [terms_of(other)[:-1].sum(dim=0) for other in alike[:_MOST_GUESSED_TABLES]]
    sums = {
        "without its last lookup": total - terms[-1:].sum(dim=0),
        "without its first lookup": total - terms[:1].sum(dim=0),
        "that is cut short": torch.cat([total, terms.cumsum(0)]),
        "with one lookup left out": torch.cat([total, total - terms]),
        "with one lookup counted twice": torch.cat([total, total + terms]),
        "with the next bag's first lookup added": total + following,
        "whose ids are off by one": torch.stack(
            [terms_of(table, by)[:-1].sum(0) for by in (-1, 1)]
        ),
        "that reads another table": torch.stack(elsewhere),
    }
    count = max(1, length)
    divisor = count if workload.pooling == "mean" else 1
    unweighted = rows_of(table, ids[:-1]).double().sum(dim=0, keepdim=True)
    return {
        (Cause.OTHER_SETTING, "sum pooling"): total,
        (Cause.OTHER_SETTING, "mean pooling"): total / count,
        (Cause.OTHER_SETTING, "no per-sample weights"): unweighted / divisor,
    } | {(Cause.OTHER_LOOKUPS, words): ways / divisor for words, ways in sums.items()}


def expected_weight_gradients(
    kernel: LoadedBackend, step: Step, rows_of: RowSource, table: int, positions: torch.Tensor
) -> Expected:
    """For each lookup, the dot product of its row, before the update, and its bag's gradient."""
    inputs, workload = step.inputs, step.inputs.workload
    bags, dim = inputs.bags_at(positions), workload.dim[table]
    terms = step.clipped(bags, dim) * rows_of(table, inputs.batch.indices[positions].long())
    if workload.pooling == "mean":
        terms /= inputs.bounds(bags)[1].unsqueeze(1)
    values, largest = terms.sum(dim=1, keepdim=True), terms.abs().amax(dim=1, keepdim=True)
    tolerance = sum_tolerance(kernel, "backward", values, terms.new_tensor(dim), 2 * largest + 1e-3)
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
        self,
        kernel: LoadedBackend,
        workload: Workload,
        rows: Mapping[int, torch.Tensor],
        device: torch.device,
    ) -> None:
        """`rows` are by table, distinct and in rising order. Their values are kept on `device`."""
        self._workload = workload
        self._kernel = kernel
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
        self.weights = self.at_start = weights
        # The drift is how far each value's error may have moved in all. It is the tolerance, unless
        # weight decay has shrunk earlier errors.
        self.tolerance = self.drift = torch.zeros_like(weights)

    def kept_shares(self, step: Step) -> Shares | None:
        """Shares that serve every visit to the batch, unless they would take much memory."""
        found, total = [], 0
        for lookups in self._lookups(step):
            found.append(lookups)
            total += lookups.shape[1]
            if total > _MOST_KEPT_LOOKUPS:
                return None
        # They are joined, so that a piece can span tables.
        shares = self.shares(step, [torch.cat(found, dim=1)] if found else [])
        pieces = [(bags, matrix.coalesce().clone()) for bags, matrix in shares.pieces]
        return replace(shares, pieces=pieces)

    def shares(self, step: Step, found: Iterable[torch.Tensor]) -> Shares:
        """Of these lookups, for one use. They are worked out a piece at a time."""
        inputs, count = step.inputs, len(self.ids)
        counts, noise = torch.zeros(2, count, dtype=torch.float64, device=inputs.device)

        def share(lookups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            positions, slots = lookups
            bags, columns = inputs.bags_at(positions).unique_consecutive(return_inverse=True)
            lengths, factors = inputs.bounds(bags)[1], noise.new_ones(len(slots))
            counts.index_add_(0, slots, factors)
            if self._workload.weighted and inputs.batch.per_sample_weights is not None:
                factors *= inputs.batch.per_sample_weights.detach()[positions]
            if self._workload.pooling == "mean":
                factors /= lengths.index_select(0, columns)
            errors = step.largest(bags) * gradient_error(self._kernel, lengths)
            noise.index_add_(0, slots, factors.abs() * errors.index_select(0, columns))
            return bags, torch.sparse_coo_tensor(
                torch.stack([slots, columns]), factors, (count, len(bags)), check_invariants=False
            )

        size = piece_size(inputs.device, self._width)
        pieces = (share(piece) for each in found for piece in each.split(size, 1) if piece.numel())
        return Shares(pieces, counts[:, None], noise[:, None])

    def _lookups(self, step: Step) -> Iterator[torch.Tensor]:
        """[2, lookups] tensors: where in the indices these rows are, and their slots."""
        first_slot = 0
        for table, rows in self._rows.items():
            first, last, count = int(rows[0]), int(rows[-1]), len(rows)
            # A hash table by the low bits. Where it spans all the rows, no two of them collide.
            mask = 2 ** min(last - first, 64 * count).bit_length() - 1
            hashed = rows.new_full((mask + 1,), -1, dtype=torch.int32)
            hashed[rows & mask] = torch.arange(count, dtype=torch.int32, device=rows.device)
            for positions, piece in step.lookups(self._kernel.features_by_table[table]):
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
        shares = shares or self.shares(step, self._lookups(step))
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
        how far the rows' drift may move it. `factors` is [1, lookups], and holds the weights.
        """
        rows, drift, sizes = self.weights[slots, :dim], self.drift[slots, :dim], factors.abs()
        pooled, drifted = factors @ rows, sizes @ drift
        largest_term = ((rows.abs() + drift + 1) * sizes.T).max()
        length = rows.new_tensor(len(rows))
        rounding = sum_tolerance(
            self._kernel, "forward", pooled.abs() + drifted, length, largest_term
        )
        divisor = length if self._workload.pooling == "mean" else 1
        return pooled / divisor, rounding / divisor, drifted / divisor

    def beside(self, actual: torch.Tensor, steps: Collection[Step] = ()) -> Comparison:
        """`actual` has the backend's rows. Given all `steps`, a reason can try them another way."""
        kernel, tables, ids = self._kernel, self.tables, self.ids

        def traits() -> dict[Trait, torch.Tensor]:
            is_repeated = torch.zeros_like(ids, dtype=torch.bool)
            for step in steps:
                found = self._lookups(replace(step, probes=None))
                counts = (slots.bincount(minlength=len(ids)) for _, slots in found)
                is_repeated |= sum(counts, torch.zeros_like(ids)) > 1
            is_last = ids == ids.new_tensor(self._workload.rows)[tables] - 1
            return {Trait.REPEATED: is_repeated, Trait.LAST_ROW: is_last}

        def guess(slot: int) -> Guesses:
            rows = {int(tables[slot]): ids[slot : slot + 1]}
            return {
                (Cause.OTHER_SETTING, words): stepped(kernel, rows, steps, **fields).weights
                for words, fields in _OTHER_SETTINGS.items()
                if steps
            }

        places = {"table": tables, "row": ids}
        compared = actual, self.weights, self.tolerance
        return Comparison(*compared, lambda: places, traits, "checked row", guess, self.at_start)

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
        if self._workload.weights_dtype == "fp16":  # a value that has overflowed never comes back
            error.masked_fill_(
                self.weights.abs() + self.tolerance + error >= LARGEST_FP16, torch.inf
            )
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


def stepped(
    kernel: LoadedBackend, rows: Mapping[int, torch.Tensor], steps: Iterable[Step], **fields: Any
) -> Reference:
    """These rows after these steps, whose visits are their numbers. `fields` alter the workload."""
    workload = replace(kernel.workload, **fields) if fields else kernel.workload
    reference = Reference(kernel, workload, rows, kernel.device)
    for step in steps:
        reference.steps = step.visit
        reference.step(
            replace(step, inputs=replace(step.inputs, workload=workload)) if fields else step
        )
    return reference
