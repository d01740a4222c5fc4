"""What the gradients of a step add up to for each row."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.verify.gradients import LARGEST_GRADIENT, PERIOD, VISIT_SHIFT, Step
from embbench.worker.verify.inputs import piece_elements, pieces
from embbench.worker.verify.tolerance import ULP
from embbench.workload.spec import Workload

_FEWEST_COLUMNS = 16


class RowSet:
    """Some distinct rows of a table, in rising order, and their lookups among a batch's indices."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows
        self._first, self._last = int(rows[0]), int(rows[-1])
        # A hash table by the low bits. Where it spans all the rows, no two of them collide.
        span = self._last - self._first + 1
        self._mask = 2 ** min(span, 64 * len(rows)).bit_length() - 1
        self._is_exact = span <= self._mask
        self._slots = torch.full((self._mask + 1,), -1, dtype=torch.int32, device=rows.device)
        self._slots[rows & self._mask] = torch.arange(len(rows), device=rows.device).int()

    def find(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The places in `indices` that hold one of the rows, and which row each is."""
        indices = indices.long()
        slots = self._slots.index_select(0, indices & self._mask)
        may_match = (slots >= 0) & (indices >= self._first) & (indices <= self._last)
        places = may_match.nonzero().squeeze(1)
        if self._is_exact:
            return places, slots.index_select(0, places).long()
        candidates = indices.index_select(0, places)
        slots = torch.searchsorted(self.rows, candidates)
        matches = self.rows.index_select(0, slots) == candidates
        return places[matches], slots[matches]


@dataclass(frozen=True)
class RowGradients:
    sums: torch.Tensor  # [rows, dim], over each row's lookups
    noise: torch.Tensor  # [rows, 1], what rounding may add to a sum
    touched: torch.Tensor  # [rows, 1], whether the row is looked up


def row_gradients(step: Step, features: list[int], rows: RowSet) -> RowGradients:
    """`features` are those that read the rows' table."""
    workload = step.inputs.workload
    dim = workload.dim[workload.feature_tables[features[0]]]
    sums = torch.zeros(len(rows.rows), dim, dtype=torch.float64, device=step.inputs.device)
    noise, touched = sums.new_zeros(len(sums)), sums.new_zeros(len(sums), dtype=torch.bool)
    for terms in _terms_of(step, features, rows):
        values = step.clip(step.pattern.rows(terms.starts, dim).mul_(terms.multipliers[:, None]))
        sums.index_add_(0, terms.slots, values.mul_(terms.factors[:, None]))
        noise.index_add_(0, terms.slots, terms.noise)
        touched.index_fill_(0, terms.slots, True)
    return RowGradients(sums, noise.unsqueeze(1), touched.unsqueeze(1))


class VisitGradients:
    """Some rows' gradients on any visit to one batch. The batch is scanned once, for a sparse
    matrix that says how much of each bag's gradient goes to each row.
    """

    def __init__(
        self, step: Step, tables: list[tuple[list[int], RowSet]], dims: torch.Tensor
    ) -> None:
        """`tables` has each table's features and rows, and `dims` is [rows of all tables, 1]."""
        self._step = step
        self._is_column = torch.arange(int(dims.max())) < dims
        noise = torch.zeros(len(dims), dtype=torch.float64, device=step.inputs.device)
        places = [noise.new_empty(2, 0, dtype=torch.int64)]
        factors, first_slot = [noise.new_empty(0)], 0
        for features, rows in tables:
            for terms in _terms_of(step, features, rows):
                places.append(torch.stack([terms.slots + first_slot, terms.starts % PERIOD]))
                factors.append(terms.factors)
                noise.index_add_(0, places[-1][0], terms.noise)
            first_slot += len(rows.rows)
        entries = torch.cat(places, dim=1)
        self._starts, entries[1] = entries[1].unique(return_inverse=True)
        shape = (len(dims), len(self._starts))
        self._shares = torch.sparse_coo_tensor(
            entries, torch.cat(factors), shape, check_invariants=False
        ).coalesce()
        self._noise = noise.unsqueeze(1).cpu()
        self._touched = entries[0].bincount(minlength=len(dims)).unsqueeze(1).cpu() > 0

    def on(self, visit: int) -> RowGradients:
        step, starts, sums = self._step, self._starts + visit * VISIT_SHIFT, []
        size = max(_FEWEST_COLUMNS, piece_elements(starts.device) // max(1, len(starts)))
        for columns in pieces(0, self._is_column.shape[1], size):
            values = step.pattern.rows(starts + columns.start, columns.stop - columns.start)
            sums.append(torch.sparse.mm(self._shares, step.clip(values)))
        within_dims = torch.cat(sums, dim=1).cpu() * self._is_column
        return RowGradients(within_dims, self._noise, self._touched)


@dataclass(frozen=True)
class _Terms:
    """Some lookups' parts in their rows' gradients. Each field has a value for each lookup."""

    slots: torch.Tensor  # of its row, in the RowSet
    starts: torch.Tensor  # of its bag, in the output
    multipliers: torch.Tensor  # of the bag's gradient, before clipping
    factors: torch.Tensor  # and after it
    noise: torch.Tensor


def _terms_of(step: Step, features: list[int], rows: RowSet) -> Iterator[_Terms]:
    inputs, workload = step.inputs, step.inputs.workload
    dim = workload.dim[workload.feature_tables[features[0]]]
    # FBGEMM's CUDA kernel stores a mean's divided gradient in the output's type.
    division = ULP[workload.output_dtype] / 2 if workload.pooling == "mean" else 0
    clipping = _bound_error(workload)
    summation = ULP[workload.weights_dtype] / 2  # autograd sums in the table's own type
    for feature in features:
        for positions, slots, multipliers in _lookups_of(step, feature, rows, dim):
            bags, lengths = inputs.bags_at(feature, positions)
            factors = inputs.factors(positions, lengths)
            # The lookups of one bag share a gradient, so their rounding errors add up faster.
            root = lengths.double().sqrt()
            relative = 8 * ULP["fp32"] * root + summation * root.clamp(max=4) + division + clipping
            noise = factors.abs() * step.clip(multipliers * step.pattern.largest) * relative
            yield _Terms(slots, inputs.output_starts(feature, bags), multipliers, factors, noise)


def _bound_error(workload: Workload) -> float:
    """Relative. A kernel may clip in the gradient's own type, which rounds the bound."""
    bound = workload.max_gradient
    if not 0 < bound < LARGEST_GRADIENT:
        return 0.0
    rounded = torch.tensor(bound, dtype=TORCH_DTYPES[workload.output_dtype]).item()
    return abs(rounded - bound) / bound


def _lookups_of(
    step: Step, feature: int, rows: RowSet, dim: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """The lookups of the rows, a piece at a time: their positions, their slots in `rows`, and their
    gradients' multipliers.
    """
    indices, size = step.inputs.batch.indices, piece_elements(step.inputs.device)
    if step.probes is not None:
        if probe := step.probes.get(feature):
            places, slots = rows.find(indices.index_select(0, probe.positions))
            yield probe.positions[places], slots, probe.multipliers[places]
        # The other bags have no gradient, but weight decay moves their rows all the same.
        if not step.inputs.workload.weight_decay:
            return
    multiplier = indices.new_full((1,), step.probes is None, dtype=torch.float64)
    span = step.inputs.span(feature)
    for scanned in pieces(span.start, span.stop, size):
        places, slots = rows.find(indices[scanned])
        for piece in pieces(0, len(places), max(1, size // dim)):
            yield places[piece] + scanned.start, slots[piece], multiplier
