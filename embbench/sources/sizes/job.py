"""The one rule by which records of batch sizes become a job.

A job has a size for every step, feature and rank, and each record fills some of those cells. Equal
copies count once. Differing copies are refused, unless the user says that the job was restarted.
A step with an empty cell is refused too, unless it is the first or the last.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from embbench.errors import UserError
from embbench.lists import first_few
from embbench.notes import InputNote, Note
from embbench.sources.options import Reading
from embbench.workload.draws import Ints
from embbench.workload.steps import StepSizes, check_steps

ABSENT = -1  # in place of a size or a label that the file does not give
_MOST_STEPS_IN_A_PATTERN = 100


@dataclass(frozen=True)
class Records:
    """Records of one file that are alike, such as lines. Each array broadcasts over `sizes`.

    Sizes with one column are the batch of the rank in `ranks`. Sizes with more have a column for
    every rank, and `ranks` only says who wrote them. A line that is cut off has no rows.
    """

    sizes: Ints  # [record, row, column]
    quote: Callable[[int], str]  # where a record stood, and what it says
    steps: Ints
    are_steps_counted: bool  # from 0, because the file shows none
    names: tuple[str, ...] = ()
    rows: Any = None  # positions in `names`, unless the rows are simply in their order
    # A number, or an array.
    ranks: Any = ABSENT
    epochs: Any = ABSENT
    lookups: Any = ABSENT
    world_size: int = 0  # if the file says it

    def quote_first(self, where: Any) -> str:
        """The first record that has a cell where this is true."""
        return self.quote(np.nonzero(np.broadcast_to(where, self.sizes.shape))[0][0])


def assemble(
    every: list[Records], reading: Reading
) -> tuple[StepSizes, tuple[str, ...], list[Note]]:
    """The job, its features' names and its notes. `every` is in the order of writing."""
    parts = [part for part in every if part.sizes.size]
    cut_off = [part.quote(0) for part in every if not part.sizes.size]
    if not parts:
        raise UserError(f"no line has whole sizes; {cut_off[0]} is cut off")
    _check_alike(parts)
    names, rows = _features(parts)
    ranks, are_columns, notes = _ranks(parts, every)
    numbers, places = _steps(every)
    shape = len(numbers), len(names) or int(rows[0].max()) + 1, ranks
    check_steps(*shape)
    only, *others = every
    if not others and only.rows is None and only.sizes.shape == shape and not are_columns:
        # One record for each step leaves nothing to join, which spares a large array two copies.
        lookups = only.lookups if np.ndim(only.lookups) else None
        return StepSizes.checked(only.sizes, numbers[places(only).ravel()], lookups), names, notes

    def name_of(cell: int) -> str:
        step, row, rank = np.unravel_index(cell, shape)
        return f"step {numbers[step]}, feature {names[row] if names else row}, rank {rank}"

    # For each size, its place in the job. What is absent goes to a spare place at the end.
    filling = []
    for part, row in zip(parts, rows, strict=True):
        columns = part.ranks if are_columns else np.arange(ranks)
        cells = (places(part) * shape[1] + row) * ranks + columns
        filling.append((part, np.where(part.sizes == ABSENT, ABSENT, cells)))
    sizes = _filled("sizes", filling, shape, name_of, reading)
    lookups = None
    if any(np.max(part.lookups) != ABSENT for part in parts):
        lookups = _filled("lookups", filling, shape, name_of, reading)

    is_empty = (sizes if lookups is None else lookups) == ABSENT
    is_whole = ~is_empty.any(axis=(1, 2))
    is_refused = ~is_whole
    # Without numbers, nothing says that it is the last step which a rank lacks.
    if is_whole.any() and not parts[0].are_steps_counted:
        is_refused[[0, -1]] = False
    if is_refused.any():
        cell = int((is_empty & is_refused[:, None, None]).argmax())
        fault = f"{name_of(cell)} has no {'size' if sizes.flat[cell] == ABSENT else 'lookups'}"
        if cut_off:
            fault += f", and {cut_off[0]} is cut off"
        raise UserError(f"{fault}. {_way_past(numbers[is_refused].tolist(), parts[0], reading)}")

    job = StepSizes(sizes, numbers, lookups)
    if cut_off:
        notes.append(InputNote.LINES_CUT_OFF.note(count=len(cut_off), first=cut_off[0]))
    if not is_whole.all():
        notes.append(InputNote.STEPS_LEFT_OUT.note(named=first_few(numbers[~is_whole].tolist())))
        job = job.at(np.flatnonzero(is_whole))
    return StepSizes.checked(job.sizes, job.numbers, job.lookups), names, notes


def _filled(
    what: str,
    filling: list[tuple[Records, Ints]],
    shape: tuple[int, int, int],
    name_of: Callable[[int], str],
    reading: Reading,
) -> Ints:
    """The job's sizes or lookups. The last copy is written, and then all are compared with it."""
    filled = np.full(np.prod(shape) + 1, ABSENT)
    for part, cells in filling:
        filled[cells] = getattr(part, what)
    filled[ABSENT] = ABSENT
    for part, cells in filling:
        given, kept = getattr(part, what), filled[cells]
        differs = (given != kept) & (given != ABSENT) & (kept != ABSENT)
        if (reading.restarted and not part.are_steps_counted) or not differs.any():
            continue
        cell = cells[differs][0]
        last, its_cells = next(each for each in reversed(filling) if cell in each[1])
        is_kept = (its_cells == cell) & (getattr(last, what) == filled[cell])
        raise UserError(
            f"{name_of(cell)} has different {what} in {part.quote_first(differs)} and in "
            f"{last.quote_first(is_kept)}. If they are of different steps or ranks, print step=N "
            "and rank=N, or name files like rank0.log. --match REGEX chooses lines, and its groups "
            "step and rank can find those. Of a numbered step, --restarted takes the last copy"
        )
    return filled[:-1].reshape(shape)


def _way_past(unfinished: list[int], part: Records, reading: Reading) -> str:
    if part.are_steps_counted:
        return "Give every size, with 0 for no samples; in a log, print step=N"
    way = (
        f"Steps that are unfinished: {len(unfinished):,} ({first_few(unfinished)}). Add what is "
        "missing, with 0 for no samples, or remove their lines"
    )
    if len(unfinished) > _MOST_STEPS_IN_A_PATTERN:
        return way
    without_them = rf"^(?!.*step\W+({'|'.join(map(str, unfinished))})\b)"
    return f"{way}. In a log, {reading.narrowed(without_them)} leaves them out"


def _check_alike(parts: list[Records]) -> None:
    first = parts[0]
    for part in parts:
        faults = {
            "only one shows a rank": np.equal(part.ranks, ABSENT) != (np.ravel(first.ranks)[0] < 0),
            "only one shows a step": part.are_steps_counted != first.are_steps_counted,
            "they are for different numbers of ranks": part.sizes.shape[2] != first.sizes.shape[2],
        }
        for fault, where in faults.items():
            if np.any(where):
                raise UserError(
                    f"{first.quote(0)} and {part.quote_first(where)} do not go together, as "
                    f"{fault}. --match REGEX reads only the lines that match"
                )


def _features(parts: list[Records]) -> tuple[tuple[str, ...], list[Ints]]:
    """The job's names, and the rows that each part fills."""
    names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    row_of = {name: row for row, name in enumerate(names)}
    is_by_name = all(part.names for part in parts)
    rows = []
    for part in parts:
        row = np.arange(part.sizes.shape[1])[:, None] if part.rows is None else part.rows
        rows.append(np.array([row_of[name] for name in part.names])[row] if is_by_name else row)
        if not is_by_name and (part.names not in ((), names) or row.max() != rows[0].max()):
            raise UserError(
                f"{parts[0].quote(0)} and {part.quote(0)} have different features, and not every "
                "line names them; print keys=[...], or choose lines with --match REGEX"
            )
    return names, rows


def _ranks(parts: list[Records], every: list[Records]) -> tuple[int, bool, list[Note]]:
    """How many ranks there are, and whether each wrote a column of its own."""
    writers = [rank for rank in _distinct(part.ranks for part in every).tolist() if rank != ABSENT]
    columns = parts[0].sizes.shape[2]
    world_size = max(max(writers, default=0) + 1, *(part.world_size for part in parts))
    if columns == 1 and len(writers) > 1:
        if len(writers) < world_size:
            missing = min(set(range(len(writers) + 1)) - set(writers))
            raise UserError(
                f"the job has {world_size:,} ranks or more, but no sizes for rank {missing}"
            )
        return world_size, True, []
    # After the input exchange, a rank prints the rows of its own features only.
    has_modules = len({frozenset(part.names) for part in parts}) > 1
    lacks_ranks = world_size > 1 if columns == 1 else has_modules and 1 < len(writers) < columns
    notes = [InputNote.SOME_RANKS.note(ranks=first_few(writers))] if lacks_ranks else []
    return columns, False, notes


def _steps(parts: list[Records]) -> tuple[Ints, Callable[[Records], Any]]:
    """The steps' numbers, and a function that gives each record's place among them."""
    numbers = _distinct(part.steps for part in parts)

    def through_epochs(part: Records) -> Any:
        return part.epochs * len(numbers) + numbers.searchsorted(part.steps)

    if not any(np.isin(ABSENT, part.epochs) for part in parts):
        # Where an epoch takes the steps back to their start, they are counted through all epochs.
        order = _distinct(map(through_epochs, parts))
        places = order % len(numbers)
        if ((np.diff(places) < 0) & (places[1:] <= 1)).any():
            return np.arange(len(order)), lambda part: order.searchsorted(through_epochs(part))
    return numbers, lambda part: numbers.searchsorted(part.steps)


def _distinct(arrays: Iterable[Any]) -> Ints:
    return np.unique(np.concatenate(list(arrays), axis=None))
