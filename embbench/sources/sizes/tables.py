"""A size table as records.

Every number in its grid is a size, a label or a summary that is checked. Labels say which way the
table runs, and without any a line is a feature. Anything else is refused with its place.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embbench.errors import UserError, brief
from embbench.sources.options import Reading
from embbench.sources.sizes.grids import (
    A_FEATURE,
    A_RANK,
    ADD_STEPS,
    AXIS,
    DEVICE,
    FEATURE,
    INDEX,
    RANK,
    SIZE,
    STATISTIC,
    STEP,
    SUMMARY,
    TOTAL,
    UNTITLED,
    Grid,
    all_are,
    counts_up,
    is_a,
    is_text,
    stands_for_a_number,
)
from embbench.sources.sizes.job import ABSENT, Records
from embbench.workload.draws import Floats, Ints
from embbench.workload.steps import check_steps
from embbench.workload.values import MAX_COUNT

_TITLES = {"step": STEP, "feature": FEATURE, "rank": f"{RANK}|{DEVICE}"}
_BESIDE_THE_SIZES = {"lookups": "lookups|lengthperkey", "epochs": "epoch"}
_A_COLUMN = r"(v|col|column|bs?|batchsize)?\d+"
# Numbers under these titles are no batch sizes, and neither are such columns features.
_OTHER = r"node|host(name)?|machine|localrank|shard|worldsize|epoch|time(stamp)?|loss|phase|split"
_TABLE_FIELD = r"rows|dims?|bag.*|zipf|numembeddings|embeddingdim|hashsize|pooling.*"
_ADD_A_HEADER = "add a header such as feature,rank0,rank1 or rank,user,item"
_LABEL_COLUMNS = 20  # are looked for at each end of a line
_MOST_SUMMARIES = 10

_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019_ ])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")
_DECIMAL = re.compile(r"(?!0\d\d$)\+?(\d+([.,])\d*|\d+)([eE][-+]?\d+)?")
_ROUNDED = re.compile(r"\d\.(\d{3,}[1-9])[eE]\+(\d\d)")
_FAULTS = {
    "": "is empty; write 0 for no samples",
    r"0\d\d": "looks like part of a number that was split at its thousands separator",
    r"\d{1,3}([., ]\d{3})+": "could be read in two ways; write it without a separator",
    _ROUNDED.pattern: "was rounded when it was printed; write the sizes as integers",
    "(?s).*": f"is not a whole number from 0 to the limit of {MAX_COUNT:,}",
}


@dataclass(frozen=True)
class _Axes:
    sizes: list[int]  # columns
    down: dict[str, int | None]  # an axis's column of labels, or None if the lines only count it
    across: str | None  # the axis that the columns of sizes run along


@dataclass(frozen=True)
class _Labels:
    """One axis's labels, in the order in which the file first has them."""

    names: list[str]
    of_cells: Ints  # positions in `names`, which broadcast over [line, column of sizes]
    fault: Callable[[int, str], UserError]  # at the cell where a label first stands


def records_of(grid: Grid, reading: Reading, file: str) -> Records:
    if reading.match:
        kept = [row for row in range(len(grid.lines)) if reading.pattern.search(grid.text(row))]
        if not kept:
            raise UserError("no line matches --match")
        grid = replace(grid, cells=grid.cells[kept], lines=grid.lines[kept])
    beside = {
        what: at
        for what, title in _BESIDE_THE_SIZES.items()
        for at in range(len(grid.titles))[:_LABEL_COLUMNS]
        if is_a(title, grid.titles[at])
    }
    axes = _find_axes(grid, set(beside.values()))
    steps, features, ranks = (_labels(grid, axes, axis) for axis in _TITLES)
    is_job = "step" in (*axes.down, axes.across)
    if "lookups" in beside and len(axes.sizes) > 1:
        raise grid.fault(None, beside["lookups"], "needs a line for each size; remove the column")
    shape = [len(labels.names) for labels in (steps, features, ranks)]
    check_steps(shape[0], *(max(1, length - _MOST_SUMMARIES) for length in shape[1:]))

    used = np.flatnonzero(np.bincount(grid.cells[:, [*axes.sizes, *beside.values()]].ravel()))
    numbers = np.empty(len(grid.texts))  # of each text
    numbers[used] = _parsed([grid.texts[cell] for cell in used], grid)
    cube = np.zeros(shape)
    cube[steps.of_cells, features.of_cells, ranks.of_cells] = numbers[grid.cells[:, axes.sizes]]
    kept_ranks = [at for at, name in enumerate(ranks.names) if not is_a(SUMMARY, name)]
    kept_features = _features(features, cube[:, :, kept_ranks], bool(axes.across))
    _check_summaries(features, cube[:, :, kept_ranks], kept_features)
    _check_summaries(ranks, cube[:, kept_features].swapaxes(1, 2), kept_ranks)
    is_size = np.isin(features.of_cells, kept_features) & np.isin(ranks.of_cells, kept_ranks)
    if is_job:  # a blank is an unfinished step, which the job may or may not have
        is_size = is_size & (grid.cells[:, axes.sizes] > 0)

    names = tuple(features.names[at] for at in kept_features)
    if all(name.isdecimal() and len(name) < 20 for name in names):
        names = ()
        if is_job or "rank" in axes.down:
            kept_features.sort(key=lambda at: int(features.names[at]))
    rows = np.zeros(shape[1], dtype=np.int64)
    rows[kept_features] = range(len(kept_features))
    others: dict[str, Any] = {
        what: _whole(grid, numbers, [at], is_size.any(1, keepdims=True))
        for what, at in beside.items()
    }
    if shape[2] > 1 or re.search(r"\D|[1-9]", ranks.names[0]) or axes.down.get("rank") is not None:
        others["ranks"] = _rank_numbers(ranks, kept_ranks, is_job)[ranks.of_cells, None]
    return Records(
        _whole(grid, numbers, axes.sizes, is_size),
        lambda row: f"{file}line {grid.lines[row]} ({brief(grid.text(row))})",
        _step_numbers(grid, steps)[steps.of_cells, None],
        not is_job,
        names,
        rows[features.of_cells, None],
        **others,
    )


def _find_axes(grid: Grid, others: set[int]) -> _Axes:
    """Which columns are sizes, and which give their step, feature and rank."""
    titles = grid.titles
    is_used = grid.cells.any(axis=0) | np.array(titles, dtype=bool)
    used = [at for at in np.flatnonzero(is_used).tolist() if at not in others]
    tops = {at: grid.top(at) for at in used[:_LABEL_COLUMNS] + used[-_LABEL_COLUMNS:]}
    texts = [at for at, top in tops.items() if _is_text_column(titles[at], top)]
    indexes: list[int] = []
    for at in tops:
        is_before_names = texts and at < texts[0] and counts_up(tops[at])
        is_untitled = is_a(UNTITLED if "rank" in titles[:at] else INDEX, titles[at])
        if at in texts:
            continue
        if at != used[-1] and (is_untitled if grid.header_line else is_before_names):
            indexes.append(at)
        elif not is_a(AXIS, titles[at]):
            break
    down: dict[str, int | None] = {}
    for axis in _TITLES:
        if (column := _titled(grid, axis, tops, texts, indexes)) is not None:
            down[axis] = column
    labels = {*texts, *indexes, *down.values()}
    sizes = [at for at in used if at not in labels]
    if not sizes:
        raise UserError(f"no column holds batch sizes; {_ADD_A_HEADER}")
    heads = [titles[at] for at in sizes]
    is_long = len(sizes) == 1 and is_a(SIZE, heads[0])
    for at in texts:
        if at in down.values() or is_a(_OTHER, titles[at]):
            continue
        if "rank" not in down and not all_are(A_RANK, heads) and all_are(A_RANK, tops[at]):
            down["rank"] = at
        elif "feature" not in down and ("rank" not in down or is_long):
            down["feature"] = at
    has_repeats = any(len(set(tops[at])) < len(tops[at]) for at in tops if at not in sizes)
    if is_long and has_repeats and "step" not in down and len({*indexes, *down.values()}) > 1:
        # stack() and melt() leave numbered axes without a title.
        missing = [axis for axis in ("rank", "feature") if axis not in down]
        down |= zip(missing, indexes[::-1], strict=False)
    across = _across(grid, down, sizes, bool(indexes))
    if not down or not grid.header_line:
        _check_no_labels_among(grid, sizes, is_indexed=bool(indexes or down))
    if not down:
        down["rank" if across == "feature" else "feature"] = indexes[-1] if indexes else None
    return _Axes(sizes, down, across)


def _is_text_column(title: str, cells: list[str]) -> bool:
    if is_a(f"{A_RANK}|{_A_COLUMN}|batchsize", title):
        return False
    return any(map(is_text, cells)) and not any(map(stands_for_a_number, cells))


def _titled(
    grid: Grid, axis: str, tops: dict[int, list[str]], texts: list[int], indexes: list[int]
) -> int | None:
    """The column that is titled as this axis. A feature too may be called device or key."""
    titles = grid.titles
    titled = [at for at in tops if is_a(_TITLES[axis], titles[at])]
    titled.sort(key=lambda at: (axis not in titles[at].lower(), at not in texts))
    has_size_column = any(is_a("batchsizes?|bs|value", titles[at]) for at in tops)
    for at in titled:
        is_first = all(n in texts + indexes or is_a(STEP, titles[n]) for n in tops if n < at)
        if titles[at] == "device":  # a common feature, so its numbers must be those of ranks
            is_first &= "0" in tops[at] or "1" in tops[at]
        is_counting = len(set(tops[at])) > 1 and counts_up(list(dict.fromkeys(tops[at])))
        is_named = axis == "step" or axis in titles[at].lower() or at in texts
        if is_named or is_first or is_counting or has_size_column:
            if axis == "feature":  # its id beside its name is an index
                indexes += [other for other in titled if other < at and other not in texts]
            return at
    return None


def _across(
    grid: Grid, down: dict[str, int | None], sizes: list[int], is_indexed: bool
) -> str | None:
    """The axis of the columns. By default it is the ranks, and names are those of features."""
    heads = [grid.titles[at] for at in sizes]
    for axis, title in _TITLES.items():
        if grid.column_axis and is_a(title, grid.column_axis) and axis not in down:
            return axis
    are_ranks, are_numbers = all_are(A_RANK, heads), all_are(_A_COLUMN, heads)
    is_one_size = len(heads) == 1 and is_a(SIZE, heads[0])
    are_names = any(heads) and not (are_ranks or are_numbers or is_one_size)
    features, ranks = down.get("feature"), down.get("rank")
    if features is not None and ranks is not None:
        extra = [at for at in sizes if not is_a(f"{SIZE}|n|.*(batch|samples).*", grid.titles[at])]
        if odd := [ranks] if are_ranks else extra + sizes[1:]:
            raise grid.fault(
                None, odd[0], "is not a step, feature, rank or size; remove the column"
            )
        return None

    # print(frame) puts the name of the columns where a file has that of the lines.
    is_printed = grid.delimiter == " " and grid.column_axis is None and 0 in (features, ranks)
    if is_printed and counts_up(heads) and counts_up(grid.top(0)):
        raise grid.fault(None, 0, f"could name either the rows or the columns; {_ADD_A_HEADER}")
    is_unclear = False
    across = "feature" if are_names else "rank"
    if ranks is not None:
        if (are_ranks or are_numbers) and not re.search(r"\d", "".join(grid.top(ranks))):
            down["feature"] = down.pop("rank")
            return "rank"
        if are_ranks:
            raise grid.fault(
                None, ranks, "and the columns of sizes both are ranks; remove one title"
            )
        across = "feature"
    elif features is not None:
        labels = grid.top(features)
        is_titled = is_a(f"{FEATURE}|name", grid.titles[features])
        is_clear = is_titled and any(map(is_text, labels)) and not all_are(A_RANK, labels)
        is_unclear = are_names and len(heads) > 1 and not (is_clear or re.search(r"\d", heads[0]))
        across = "rank"
    elif are_names and not all_are(A_FEATURE, heads) and not (len(heads) == 1 and "step" in down):
        # With no index below it, this line might as well be a sentence above a bare matrix.
        is_sentence = not (is_indexed or down)
        is_unclear = (
            (is_sentence and any(re.match(r"[A-Z]|.* |(batch|sizes)$", head) for head in heads))
            or len({re.sub(r"\d+", "0", head) for head in heads}) == 1
            or all_are(r"(rank|gpu|worker|trainer|host|node).+|.+rank\d+", heads)
        )
    if is_unclear:
        raise grid.fault(None, sizes[0], f"could name a feature or a rank; {_ADD_A_HEADER}")

    foreign = f"{_OTHER}|{RANK}|{STEP}|lookups"
    if across == "rank":
        foreign += f"|{FEATURE}|{_TABLE_FIELD}|{DEVICE}|{A_FEATURE}"
    # Beside a column of batch sizes, no other holds any.
    size_title = "batchsizes?|sizes?|bs" if across == "rank" else "batchsizes?"
    has_size_column = len(heads) > 1 and any(is_a(size_title, head) for head in heads)
    for at, head in zip(sizes, heads, strict=True):
        if head and (is_a(foreign, head) or (has_size_column and not is_a(size_title, head))):
            raise grid.fault(None, at, f"does not look like a {across}'s size; remove the column")
    return across


def _check_no_labels_among(grid: Grid, sizes: list[int], *, is_indexed: bool) -> None:
    """Numbers that count up may be pandas' labels, or may be sizes."""
    if len(grid.cells) < 2:
        return
    top = [grid.texts[cell] for cell in grid.cells[0, sizes[:1000]]]
    if not grid.header_line and counts_up(top) and (len(top) > 1 or not is_indexed):
        raise grid.fault(0, sizes[0], f"could start the ranks' numbers or sizes; {_ADD_A_HEADER}")
    if is_indexed:
        return
    blocks = np.diff([-1, *np.flatnonzero(np.diff(grid.lines) > 1), len(grid.lines) - 1])
    if len(blocks) > 2 and blocks.min() == blocks.max() > 1:
        raise UserError(
            f"its {len(blocks):,} blocks of {blocks[0]:,} lines could be steps. If they are, "
            f"{ADD_STEPS}; if not, remove the lines between them"
        )
    if len(sizes) < 2 or re.search(r"\d", grid.titles[sizes[0]]):
        return
    first, second = grid.top(sizes[0]), grid.top(sizes[1])
    if counts_up(first) or (len(first) > 3 and counts_up(first, 1)):
        raise grid.fault(
            0,
            sizes[0],
            "could start an index or sizes; title the column feature or rank, or as rank0 if it "
            "holds sizes",
        )
    is_grid = len(set(zip(first, second, strict=True))) == len(set(first)) * len(set(second))
    if len(sizes) == 3 and is_grid and len(first) >= 4 and {"0"} < set(second):
        raise grid.fault(
            0,
            sizes[0],
            "and the next cell could be feature and rank; if so, add the header "
            "feature,rank,batch_size",
        )


def _labels(grid: Grid, axes: _Axes, axis: str) -> _Labels:
    if axis == axes.across:
        names = [grid.titles[at] for at in axes.sizes]
        if not any(names) or (len(names) == 1 and is_a(SIZE, names[0])):
            names = list(map(str, range(len(names))))
        if len(set(names)) < len(names):
            repeat = next(at for at, name in enumerate(names) if names.index(name) < at)
            raise grid.fault(None, axes.sizes[repeat], f"repeats a {axis}")
        positions = np.arange(len(names))[None]
        return _Labels(names, positions, lambda at, fault: grid.fault(None, axes.sizes[at], fault))
    column = axes.down.get(axis)
    if column is None:
        positions = np.arange(len(grid.cells) if axis in axes.down else 1)
        return _Labels(
            list(map(str, positions.tolist())),
            positions[:, None],
            lambda at, fault: grid.fault(at, 0, fault),
        )
    cells = grid.cells[:, column]
    if any((other or 0) > column for other in axes.down.values()):
        # A printed MultiIndex and merged cells leave out an outer label that repeats.
        cells = cells[np.maximum.accumulate(np.arange(len(cells)) * (cells > 0))]
    _, firsts, of_cells = np.unique(cells, return_index=True, return_inverse=True)
    rows = np.sort(firsts)
    names = [grid.texts[cell] for cell in cells[rows].tolist()]
    positions = np.searchsorted(rows, firsts)[of_cells, None]
    return _Labels(names, positions, lambda at, fault: grid.fault(rows[at], column, fault))


def _features(features: _Labels, cube: Floats, is_wide: bool) -> list[int]:
    """Those that are no summaries. `mean` is a feature if it is not the mean of the others."""
    names = features.names
    kept = [at for at, name in enumerate(names) if not is_a(SUMMARY, name)]
    others = cube[:, kept]
    for at in sorted(set(range(len(names))) - set(kept)):
        is_footer = is_wide and at > max(kept, default=at)
        is_stale = is_footer and is_a(rf"{TOTAL}|std.*|p\d+", names[at])
        if is_stale or not re.fullmatch(r"[a-z_\d]+", names[at]):
            continue
        if not _is_summary(names[at], cube[:, at], others):
            kept.append(at)
        elif not (is_footer or (is_a(TOTAL, names[at]) and others.shape[1] > 1)):
            raise features.fault(at, "could be a feature or a summary; rename or remove it")
    return sorted(kept)


def _check_summaries(labels: _Labels, cube: Floats, kept: list[int]) -> None:
    for at in sorted(set(range(len(labels.names))) - set(kept)):
        if not _is_summary(labels.names[at], cube[:, at], cube[:, kept]):
            raise labels.fault(
                at,
                "is taken for a summary, but does not agree with the sizes; if it is none, name it",
            )


def _is_summary(name: str, given: Floats, others: Floats) -> bool:
    if not others.size:
        return False
    statistic = (is_a(STATISTIC, name) or ["", "sum"])[1]
    percent = {"min": "0", "median": "50", "max": "100"}.get(statistic, statistic[1:])
    if percent.isdecimal():
        expected = np.percentile(others, int(percent), axis=1)
    elif statistic.startswith("std"):
        expected = others.std(axis=1, ddof=min(1, others.shape[1] - 1))
    else:
        expected = others.sum(axis=1) if statistic == "sum" else others.mean(axis=1)
    # It may be rounded. Cells that hold no number are refused later, with their own place.
    return not ((abs(given - expected) >= 1) | (np.isnan(given) > np.isnan(expected))).any()


def _rank_numbers(ranks: _Labels, kept: list[int], is_job: bool) -> Ints:
    """Ranks that only have names keep their order. A summary takes the first one's number."""
    numbers: list[float] = []
    stems = set()
    for at in kept:
        name = re.sub(r" \(.*", "", ranks.names[at].lower())
        parts = re.fullmatch(
            r"(\D+?|.*rank\D?|(?!-))(\d{1,9}(?:[.,]0*)?|\d\.\d+e\+0\d)(?![.,])\D*", name
        )
        stems.add(parts and re.sub(r"[\W\d_]", "", parts[1]))
        if len(stems) > 1:
            raise ranks.fault(at, f"is not a rank like {brief(ranks.names[kept[0]])}")
        numbers.append(float(parts[2].replace(",", ".")) if parts else len(numbers))
    # People count the GPUs of one matrix from 1.
    first = int(not is_job and len(numbers) > 1 and min(numbers) == 1)
    of_labels: Ints = np.full(len(ranks.names), int(numbers[0]))
    of_labels[kept] = numbers
    return of_labels - first


def _step_numbers(grid: Grid, steps: _Labels) -> Ints:
    numbers = _parsed([re.sub(r"(?i)^step\D?", "", name) for name in steps.names], grid)
    is_faulty = (numbers % 1 != 0) | (numbers > MAX_COUNT)
    if is_faulty.any():
        raise steps.fault(int(is_faulty.argmax()), "is not the number of a step")
    return numbers.astype(np.int64)


def _whole(grid: Grid, of_texts: Floats, columns: list[int], is_read: Any) -> Ints:
    numbers = np.where(is_read, of_texts[grid.cells[:, columns]], ABSENT)
    is_faulty = (numbers != np.floor(numbers)) | (numbers > MAX_COUNT)
    if is_faulty.any():
        row, at = np.argwhere(is_faulty)[0]
        cell = grid.texts[grid.cells[row, columns[at]]]
        fault = next(fault for form, fault in _FAULTS.items() if re.fullmatch(form, cell))
        raise grid.fault(row, columns[at], fault)
    return numbers.astype(np.int64)[:, :, None]


def _parsed(cells: list[str], grid: Grid) -> Floats:
    """NaN where a cell holds no sure number. All together show which marks group the digits."""
    grouping, decimal = set(), set()
    if grid.delimiter == "," and not grid.header_line:  # spaces may as well part the cells
        decimal.add(" ")
    has_plain = any(cell.isdecimal() and len(cell) <= 3 for cell in cells)
    for cell in cells:
        if lone := _ONE_GROUP.fullmatch(cell):
            # Beside a plain 512, no spreadsheet prints three decimals.
            if lone[1] == "," and (has_plain or grid.delimiter == "," or not cell.endswith("000")):
                grouping.add(",")
            elif has_plain and grid.delimiter in (";", "\t"):
                grouping.add(".")
        elif grouped := _GROUPED.fullmatch(cell):
            grouping.add(grouped[2])
        elif (number := _DECIMAL.fullmatch(cell)) and number[2]:
            decimal.add(number[2])
            grouping.add("." if number[2] == "," else ",")

    def parse(cell: str) -> float:
        grouped, short = _GROUPED.fullmatch(cell), _ROUNDED.fullmatch(cell)
        if grouped and (grouped[2] in grouping) == (grouped[2] in decimal):
            return np.nan
        if grouped and grouped[2] in grouping:
            return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
        is_rounded = short and len(short[1]) < int(short[2])
        return (
            float(cell.replace(",", ".")) if _DECIMAL.fullmatch(cell) and not is_rounded else np.nan
        )

    return np.array(list(map(parse, cells)))
