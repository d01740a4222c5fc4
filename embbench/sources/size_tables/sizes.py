"""Puts each number of a grid in its place, as a size or as a summary that is checked."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embbench.errors import UserError, brief
from embbench.notes.note import Note
from embbench.sources.size_tables import words
from embbench.sources.size_tables.axes import Axes
from embbench.sources.size_tables.grid import Grid
from embbench.sources.size_tables.words import is_a
from embbench.sources.steps.join import step_notes
from embbench.workload import values
from embbench.workload.draws import Floats, Ints
from embbench.workload.steps import StepSizes, check_steps

_MOST_SUMMARIES = 10
_STEP_PREFIX = re.compile(r"(?i)^step\D?")
_LAST_STEP = 10**15


@dataclass(frozen=True)
class SizeTable:
    matrix: values.Matrix | StepSizes
    names: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class _Labels:
    """One axis's labels, in the order in which the file first has them."""

    names: list[str]
    of_cells: Ints  # positions in `names`, which broadcast over [line, column of sizes]
    place: Callable[[int], str]

    def fault(self, position: int, fault: str) -> UserError:
        return UserError(f"{self.place(position)}: {brief(self.names[position])} {fault}")


def check_limits(grid: Grid, axes: Axes, lines: int) -> None:
    """Refuses what is far past a limit from the top of a file that has so many lines."""
    features = len(_labels(grid, axes, "feature").names)
    sizes = (lines - _MOST_SUMMARIES) * max(1, len(axes.sizes) - _MOST_SUMMARIES)
    if features > values.MAX_FEATURES + _MOST_SUMMARIES:
        raise UserError(f"it has more features than the limit of {values.MAX_FEATURES:,}")
    if "step" not in (*axes.down, axes.across) and sizes > values.MAX_CELLS:
        raise UserError(f"it has more sizes than the limit of {values.MAX_CELLS:,} matrix cells")


def read_sizes(grid: Grid, axes: Axes) -> SizeTable:
    check_limits(grid, axes, len(grid.cells))
    steps, features, ranks = (_labels(grid, axes, axis) for axis in ("step", "feature", "rank"))
    is_job = "step" in (*axes.down, axes.across)
    step_numbers = _step_numbers(steps, grid.delimiter)
    shape = len(steps.names), len(features.names), len(ranks.names)
    check_steps(shape[0], max(1, shape[1] - _MOST_SUMMARIES), max(1, shape[2] - _MOST_SUMMARIES))
    written = grid.cells[:, axes.sizes]
    targets = (steps.of_cells * shape[1] + features.of_cells) * shape[2] + ranks.of_cells
    targets = np.broadcast_to(targets, written.shape).ravel()
    counts = np.bincount(targets, minlength=math.prod(shape)).reshape(shape)
    sources = np.zeros(counts.size, dtype=np.int64)  # the last cell that is written for each
    np.maximum.at(sources, targets, np.arange(len(targets)))

    def place(source: int) -> str:
        return grid.place(source // len(axes.sizes), axes.sizes[source % len(axes.sizes)])

    def named(target: int) -> str:
        step, feature, rank = map(int, np.unravel_index(target, shape))
        cell = f"feature {features.names[feature]}, rank {ranks.names[rank]}"
        return f"step {steps.names[step]}, {cell}" if is_job else cell

    # A restart repeats some steps. If all are repeated, another column tells the lines apart.
    is_restart = is_job and not axes.remarks and (counts == 1).any()
    if counts.max() > 1 and not is_restart:
        target = int(np.argmax(counts > 1))
        raise UserError(
            f"{place(sources[target])}: {named(target)} is given a second time; "
            "a long table has the header feature,rank,batch_size, and step if it has steps"
        )
    cells = written.ravel()[sources].reshape(shape)
    is_given = _ranks_in_steps(counts, cells) if is_job else np.True_
    counts *= is_given
    if (is_missing := is_given & (counts == 0)).any():
        raise UserError(
            f"there is no line for {named(int(is_missing.argmax()))}; write 0 for no samples"
        )

    numbers, faults = _numbers(grid, written)
    cube = np.where(counts > 0, numbers[cells], 0)
    is_by_hand = bool(grid.delimiter) and axes.across is not None
    kept_ranks = [at for at, name in enumerate(ranks.names) if not is_a(words.SUMMARY, name)]
    kept_features = _features(features, cube[:, :, kept_ranks], is_by_hand)
    # Every line counts here, also one that a restart replaced.
    is_size = np.isin(features.of_cells, kept_features) & np.isin(ranks.of_cells, kept_ranks)
    is_size = is_size & (counts.ravel()[targets] > 0).reshape(written.shape)
    is_whole = (numbers == np.floor(numbers)) & (numbers <= values.MAX_COUNT)
    for source in np.flatnonzero(is_size & ~is_whole[written])[:1]:
        cell = written.flat[source]
        fault = (
            f"is above the limit of {values.MAX_COUNT:,}"
            if numbers[cell] > values.MAX_COUNT
            else "is not a whole number"
        )
        raise UserError(f"{place(source)}: {brief(grid.texts[cell])} {faults.get(cell, fault)}")
    _check_summaries(features, cube[:, :, kept_ranks], kept_features)
    _check_summaries(ranks, cube[:, kept_features].swapaxes(1, 2), kept_ranks)

    names = [features.names[at] for at in kept_features]
    is_numbered = all(name.isdecimal() and len(name) < 20 for name in names)
    if is_numbered and (is_job or "rank" in axes.down):
        kept_features.sort(key=lambda at: int(features.names[at]))
    rank_order = _rank_order(ranks, kept_ranks, may_start_at_one=not is_job)
    sizes = cube[:, kept_features][:, :, rank_order].astype(np.int64)
    if not is_job:
        return SizeTable(values.matrix(sizes[0]), () if is_numbered else tuple(names))
    times = counts.max(axis=1)[:, rank_order]
    has_all_ranks = times.all(axis=1)
    if not has_all_ranks.any():
        raise UserError(f"no step has sizes for all {len(rank_order)} ranks")
    job = StepSizes.checked(sizes[has_all_ranks], step_numbers[has_all_ranks])
    notes = step_notes(step_numbers, has_all_ranks, (times > 1).any(axis=1))
    return SizeTable(job, () if is_numbered else tuple(names), tuple(notes))


def _ranks_in_steps(counts: Ints, cells: Ints) -> NDArray[np.bool_]:
    """By [step, 1, rank], whether it has sizes. A pivot table leaves the others blank."""
    is_given = np.asarray(((counts > 0) & (cells > 0)).any(axis=1, keepdims=True))
    if len(counts) > 2:  # the job may have been killed while it wrote the last step
        is_given[-1] &= (counts[-1] > 0).all(axis=0)
    return is_given


def _labels(grid: Grid, axes: Axes, axis: str) -> _Labels:
    if axis == axes.across:
        names = [grid.titles[at] for at in axes.sizes]
        if not any(names) or (len(names) == 1 and is_a(words.SIZE, names[0])):
            names = list(map(str, range(len(names))))
        labels = _Labels(names, np.arange(len(names)), lambda at: grid.place(None, axes.sizes[at]))
        firsts_by_name: dict[str, int] = {}
        for at, name in enumerate(names):
            if firsts_by_name.setdefault(name, at) != at:
                raise labels.fault(at, f"repeats a {axis}")
        return labels
    column = axes.down.get(axis)
    if column is None:
        positions = np.arange(len(grid.cells) if axis in axes.down else 1)
        return _Labels(list(map(str, positions.tolist())), positions[:, None], str)
    cells = grid.cells[:, column]
    if any(other is not None and other > column for other in axes.down.values()):
        # A printed MultiIndex and merged cells leave out an outer label that repeats.
        cells = cells[np.maximum.accumulate(np.arange(len(cells)) * (cells > 0))]
    firsts = np.full(len(grid.texts), len(cells))
    np.minimum.at(firsts, cells, np.arange(len(cells)))
    rows = np.sort(firsts[firsts < len(cells)])
    names = [grid.texts[cell] for cell in cells[rows].tolist()]
    of_cells = np.searchsorted(rows, firsts)[cells, None]
    return _Labels(names, of_cells, lambda at: grid.place(rows[at], column))


def _numbers(grid: Grid, written: Ints) -> tuple[Floats, dict[int, str]]:
    """The number of each text that stands for a size. Where it is NaN, a fault says why."""
    cells = np.flatnonzero(np.bincount(written.ravel())).tolist()
    marks = words.thousands_marks([grid.texts[cell] for cell in cells], grid.delimiter)
    if grid.header_line is None and grid.delimiter == ",":
        marks.add("! ")
    numbers, faults = np.full(len(grid.texts), np.nan), {}
    for cell in cells:
        number = words.number_or_fault(grid.texts[cell], marks)
        if isinstance(number, str):
            faults[cell] = number
        else:
            numbers[cell] = number
    return numbers, faults


def _features(features: _Labels, cube: Floats, is_by_hand: bool) -> list[int]:
    """Those that are no summaries. `mean` is a feature if it is not the mean of the others."""
    names = features.names
    kept = [at for at, name in enumerate(names) if not is_a(words.SUMMARY, name)]
    others = cube[:, kept]
    for at in sorted(set(range(len(names))) - set(kept)):
        is_last = at > max(kept, default=at)
        is_stale = is_by_hand and is_last and is_a(rf"{words.TOTAL}|std.*|p\d+", names[at])
        if is_stale or not re.fullmatch(r"[a-z_\d]+", names[at]):
            continue
        if not others.size or not _is_summary(names[at], cube[:, at], others):
            kept.append(at)
        elif not (is_last and is_by_hand) and not (
            is_a(words.TOTAL, names[at]) and others.shape[1] > 1
        ):
            raise features.fault(at, "could be a feature or a summary; rename or remove it")
    return sorted(kept)


def _check_summaries(labels: _Labels, cube: Floats, kept: list[int]) -> None:
    for at in sorted(set(range(len(labels.names))) - set(kept)):
        name = labels.names[at]
        if not kept or not _is_summary(name, cube[:, at], cube[:, kept]):
            statistic = is_a(words.STATISTIC, name)
            what = statistic[1] if statistic else "sum"
            raise labels.fault(
                at, f"is not the {what} of the other sizes; correct, rename or remove it"
            )


def _is_summary(name: str, given: Floats, others: Floats) -> bool:
    statistic = is_a(words.STATISTIC, name)
    if not statistic:
        return np.array_equal(given, others.sum(axis=1))
    percent = {"min": "0", "median": "50", "max": "100"}.get(statistic[1], statistic[1][1:])
    if percent.isdecimal():
        expected = np.percentile(others, int(percent), axis=1)
    elif statistic[1].startswith("std"):
        expected = others.std(axis=1, ddof=min(1, others.shape[1] - 1))
    else:
        expected = others.mean(axis=1)
    return bool((abs(given - expected) < 1).all())  # it may be rounded


def _rank_order(ranks: _Labels, kept: list[int], *, may_start_at_one: bool) -> list[int]:
    """By their numbers, which count without a gap. Ranks that only have names keep their order."""
    numbers: dict[object, int] = {}
    stems = set()
    for at in kept:
        name = re.sub(r" \(.*", "", ranks.names[at].lower())
        numbered = re.fullmatch(
            r"(\D*?|.*rank\D?)(-?\d{1,9}(?:[.,]0*)?(?:e\+0\d)?|\d\.\d+e\+0\d)\D*", name
        )
        stems.add(re.sub(r"[\W\d_]", "", numbered[1]) if numbered else None)
        key: object = name
        if numbered:
            digits = numbered[2].lstrip("-") if numbered[1] else numbered[2]
            key = float(digits.replace(",", "."))
        if len(stems) > 1:
            raise ranks.fault(at, f"is not a rank like {brief(ranks.names[kept[0]])}; remove it")
        if numbers.setdefault(key, at) != at:
            raise ranks.fault(at, "repeats a rank")
    if None in stems:
        return kept
    in_order = sorted((key, at) for key, at in numbers.items() if isinstance(key, float))
    first = 1 if may_start_at_one and in_order[0][0] == 1 else 0
    for expected, (number, at) in enumerate(in_order, first):
        if number != expected:
            raise ranks.fault(at, f"leaves a gap: there is no rank {expected}")
    return [at for _, at in in_order]


def _step_numbers(steps: _Labels, delimiter: str) -> Ints:
    names = [_STEP_PREFIX.sub("", name) for name in steps.names]
    marks = words.thousands_marks(names, delimiter)
    numbers = []
    for at, name in enumerate(names):
        number = float(name) if name.isdecimal() else words.number_or_fault(name, marks)
        if isinstance(number, str) or number % 1 or number > _LAST_STEP:
            raise steps.fault(at, "is not the number of a step")
        numbers.append(int(number))
    return np.array(numbers, dtype=np.int64)
