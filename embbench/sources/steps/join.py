"""Joins what the ranks printed into one matrix for each step.

Before the input exchange a rank prints one column, its own. After it, a rank prints every column,
perhaps of its own features only. Either way a series fills some cells of each step's matrix. Where
two series fill the same cell they must agree, and a step with an unfilled cell is left out.
"""

import numpy as np
from numpy.typing import ArrayLike

from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.steps.series import Series
from embbench.units import first_few
from embbench.workload.draws import Ints
from embbench.workload.steps import StepSizes, check_steps

_UNFILLED = -1


def join(all_series: list[Series], ranks: int) -> tuple[StepSizes, tuple[str, ...], list[Note]]:
    """`ranks` is how many print a column each, or 0 where each prints whole rows."""
    names = _feature_names(all_series)
    row_of = {name: row for row, name in enumerate(names)}
    steps_of_series = _step_numbers(all_series)
    numbers = np.unique(np.concatenate(steps_of_series))
    shape = len(numbers), len(names) or all_series[0].shape[0], ranks or all_series[0].shape[1]
    check_steps(*shape)
    sizes = np.full(shape, _UNFILLED, dtype=np.int64)
    is_repeated = np.zeros(len(numbers), dtype=bool)
    for series, steps in zip(all_series, steps_of_series, strict=True):
        series.check_one_a_step(steps)
        series.check_restarts(steps)
        positions = np.searchsorted(numbers, steps)
        is_repeated |= np.bincount(positions, minlength=len(numbers)) > 1
        latest = len(steps) - 1 - np.unique(steps[::-1], return_index=True)[1]
        rows = [row_of[name] for name in series.names] or list(range(shape[1]))
        columns = slice(series.rank, (series.rank or 0) + 1) if ranks else slice(None)
        for records, printed in series.parsed(latest):
            cells = positions[records, None], rows, columns
            earlier = sizes[cells]
            disagrees = ((earlier != _UNFILLED) & (earlier != printed)).any(axis=(1, 2))
            if disagrees.any():
                record = records[disagrees.argmax()]
                raise UserError(
                    f"{series.place(record)}: another rank or file gives step {steps[record]} "
                    "other sizes. If each rank prints its own features, print keys=[...] too; if "
                    "these are different jobs, give each its own WORKLOAD"
                )
            sizes[cells] = printed
    is_whole = sizes.min(axis=(1, 2)) != _UNFILLED
    if not is_whole.any():
        row, rank = np.argwhere(sizes[0] == _UNFILLED)[0]
        raise UserError(
            f"no step has all its sizes: step {numbers[0]} lacks rank {rank} of feature "
            f"{names[row] if names else row}"
        )
    job = StepSizes.checked(sizes if is_whole.all() else sizes[is_whole], numbers[is_whole])
    return job, names, step_notes(numbers, is_whole, is_repeated)


def step_notes(numbers: Ints, is_whole: ArrayLike, is_repeated: ArrayLike) -> list[Note]:
    notes = []
    if lacking := numbers[np.logical_not(is_whole)].tolist():
        facts = {"count": len(lacking), "steps": len(numbers), "named": first_few(lacking)}
        notes.append(InputNote.STEPS_LEFT_OUT.note(0, **facts))
    if repeated := numbers[np.asarray(is_repeated)].tolist():
        notes.append(InputNote.STEPS_REPEATED.note(count=len(repeated), named=first_few(repeated)))
    return notes


def _feature_names(all_series: list[Series]) -> tuple[str, ...]:
    """Of all series together. Rows without names can only be matched to as many rows."""
    first = all_series[0]
    are_all_named = all(series.names for series in all_series)
    names = tuple(dict.fromkeys(name for series in all_series for name in series.names))
    same_ranks: dict[tuple[int | None, str], Series] = {}
    for series in all_series:
        rows, columns = series.shape
        if series.names and len(series.names) != rows:
            raise UserError(f"{series.place()} has {len(series.names)} keys, but {rows} rows")
        if columns != first.shape[1]:
            raise UserError(
                f"{_differing(series, first)}; keep the lines from either before or after the "
                "input exchange"
            )
        if not are_all_named and rows != first.shape[0]:
            raise UserError(
                f"{_differing(series, first)}; print keys=[...] to say which features they are"
            )
        if not are_all_named and series.names not in ((), names):
            raise UserError(f"{series.place()} names its features, and other lines do not")
        for name in series.names:
            earlier = same_ranks.setdefault((series.rank, name), series)
            if earlier is not series and set(earlier.names) != set(series.names):
                raise UserError(
                    f"{series.place()} and {earlier.place()} both have the key {name!r}, but "
                    "their other keys differ; split the log where its features change"
                )
    return names


def _differing(series: Series, first: Series) -> str:
    shapes = [" x ".join(map(str, each.shape)) for each in (series, first)]
    return f"{series.place()} has a {shapes[0]} matrix, but {first.place()} a {shapes[1]} one"


def _step_numbers(all_series: list[Series]) -> list[Ints]:
    """Where each epoch numbers its steps anew, they are counted from 0 through all epochs."""
    steps = np.concatenate([series.steps for series in all_series])
    epochs = np.concatenate([series.epochs for series in all_series])
    if any(series.begins_anew() for series in all_series):
        steps = np.unique(np.stack([epochs, steps]), axis=1, return_inverse=True)[1].ravel()
    return np.split(steps, np.cumsum([len(series.steps) for series in all_series])[:-1])
