"""Which cells of a grid are sizes, and which give their step, feature and rank."""

import re
from dataclasses import dataclass

import numpy as np

from embbench.errors import UserError, brief
from embbench.sources.size_tables import words
from embbench.sources.size_tables.grid import ADD_A_HEADER, ADD_STEPS, Grid
from embbench.sources.size_tables.words import all_are, counts_up, is_a, is_text

_TITLES = {"step": words.STEP, "feature": words.FEATURE, "rank": f"{words.RANK}|{words.DEVICE}"}
_LABEL_COLUMNS = 20  # are looked for at each end of a line


@dataclass(frozen=True)
class Axes:
    sizes: list[int]  # columns
    down: dict[str, int | None]  # an axis's column of labels, or None if the lines only count it
    across: str | None  # the axis that the columns of sizes run along
    remarks: list[int]  # columns of text that label no axis


def find_axes(grid: Grid) -> Axes:
    titles = grid.titles
    used = np.flatnonzero(grid.cells.any(axis=0) | np.array(titles, dtype=bool)).tolist()
    tops = {at: grid.top(at) for at in used[:_LABEL_COLUMNS] + used[-_LABEL_COLUMNS:]}
    texts = [at for at, top in tops.items() if _is_text_column(titles[at], top)]
    down: dict[str, int | None] = {}
    indexes: list[int] = []
    for at in tops:
        is_before_names = bool(texts) and at < texts[0] and counts_up(tops[at])
        is_untitled = is_a(words.UNTITLED if "rank" in titles[:at] else words.INDEX, titles[at])
        if (
            at != used[-1]
            and at not in texts
            and (is_untitled if grid.header_line else is_before_names)
        ):
            indexes.append(at)
        elif at not in texts and not is_a(words.AXIS, titles[at]):
            break
    for axis in _TITLES:
        if (column := _titled(grid, axis, tops, texts, indexes)) is not None:
            down[axis] = column
    sizes = [at for at in used if at not in (*texts, *indexes, *down.values())]
    if not sizes:
        raise UserError(f"no column holds batch sizes; {ADD_A_HEADER}")
    heads = [titles[at] for at in sizes]
    is_long = len(sizes) == 1 and bool(is_a(words.SIZE, heads[0]))
    are_ranks = all_are(words.A_RANK, heads)
    for at in texts:
        if at in down.values() or is_a(words.OTHER, titles[at]):
            continue
        if "rank" not in down and not are_ranks and all_are(words.A_RANK, tops[at]):
            down["rank"] = at
        elif "feature" not in down and ("rank" not in down or is_long):
            down["feature"] = at
    if is_long and "step" not in down and len({*indexes, *down.values()}) > 1:
        # stack() and melt() leave numbered axes without a title.
        missing = [axis for axis in ("feature", "rank") if axis not in down]
        if any(len(set(tops[at])) < len(tops[at]) for at in tops if at not in sizes):
            down |= dict(zip(missing[::-1], indexes[::-1], strict=False))
    remarks = [at for at in texts if at not in down.values()]
    across = _across(grid, down, sizes, bool(indexes))
    if not down:
        _check_no_labels_among(grid, sizes, is_indexed=bool(indexes))
        down["rank" if across == "feature" else "feature"] = indexes[-1] if indexes else None
    elif grid.header_line is None:
        _check_no_labels_among(grid, sizes, is_indexed=True)
    return Axes(sizes, down, across, remarks)


def _is_text_column(title: str, cells: list[str]) -> bool:
    if is_a(f"{words.A_RANK}|{words.A_COLUMN}|batchsize", title):
        return False
    return any(map(is_text, cells)) and not any(map(words.stands_for_a_number, cells))


def _titled(
    grid: Grid, axis: str, tops: dict[int, list[str]], texts: list[int], indexes: list[int]
) -> int | None:
    """The column that is titled as this axis. A feature too may be called device or key."""
    titled = [at for at in tops if is_a(_TITLES[axis], grid.titles[at])]
    titled.sort(key=lambda at: (axis not in grid.titles[at].lower(), at not in texts))
    has_size_column = any(is_a("batchsizes?|bs|value", grid.titles[at]) for at in tops)
    for at in titled:
        is_first = all(
            before in texts + indexes or is_a(words.STEP, grid.titles[before])
            for before in tops
            if before < at
        )
        if grid.titles[at] == "device":  # a common feature, so its numbers must be those of ranks
            is_first &= not {"0", "1"}.isdisjoint(tops[at])
        is_counting = len(set(tops[at])) > 1 and counts_up(list(dict.fromkeys(tops[at])))
        is_named = axis == "step" or axis in grid.titles[at].lower() or at in texts
        if is_named or is_first or is_counting or has_size_column:
            # A feature's id beside its name is an index.
            indexes += [
                other for other in titled if axis == "feature" and other < at and other not in texts
            ]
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
    are_ranks, are_numbers = all_are(words.A_RANK, heads), all_are(words.A_COLUMN, heads)
    is_one_size = len(heads) == 1 and is_a(words.SIZE, heads[0])
    are_names = not (are_ranks or are_numbers or is_one_size or not any(heads))

    def refuse(column: int, fault: str) -> UserError:
        return UserError(f"{grid.place(None, column)}: {brief(grid.titles[column])} {fault}")

    either_way = f"could name a feature or a rank; {ADD_A_HEADER}"
    features, ranks = down.get("feature"), down.get("rank")
    if features is not None and ranks is not None:
        size_title = f"{words.SIZE}|n|.*(batch|samples).*"
        extra = [at for at in sizes if not is_a(size_title, grid.titles[at])] + sizes[1:]
        if are_ranks:
            extra = [ranks]
        for at in extra:
            raise refuse(at, "is not a step, feature, rank or batch size; remove the column")
        return None
    # print(frame) puts the name of the columns where a file has that of the lines.
    is_printed = grid.delimiter == " " and grid.column_axis is None and 0 in (features, ranks)
    if is_printed and counts_up(heads) and counts_up(grid.top(0)):
        raise refuse(0, f"could name either the rows or the columns; {ADD_A_HEADER}")
    if ranks is not None:
        labels = grid.top(ranks)
        if (are_ranks or are_numbers) and not any(re.search(r"\d", label) for label in labels):
            down["feature"] = down.pop("rank")
            return "rank"
        if are_ranks:
            raise refuse(ranks, "and the columns of sizes both are ranks; remove one title")
        across = "feature"
    elif features is not None:
        labels = grid.top(features)
        is_titled = is_a(f"{words.FEATURE}|name", grid.titles[features])
        is_clear = is_titled and any(map(is_text, labels)) and not all_are(words.A_RANK, labels)
        if are_names and len(heads) > 1 and not is_clear and not re.search(r"\d", heads[0]):
            raise refuse(sizes[0], either_way)
        across = "rank"
    elif are_names and not all_are(words.A_FEATURE, heads):
        # With no index below it, this line might as well be a sentence above a bare matrix.
        is_sentence = not (is_indexed or down or grid.delimiter == "") and any(
            re.match(r"[A-Z]|.* ", head) or is_a("batch|sizes", head) for head in heads
        )
        are_alike = len({re.sub(r"\d+", "0", head) for head in heads}) == 1
        are_machines = all_are(r"(rank|gpu|worker|trainer|host|node).+|.+rank\d+", heads)
        is_one_cell = len(heads) == 1 and "step" in down
        if not is_one_cell and (is_sentence or are_alike or are_machines):
            raise refuse(sizes[0], either_way)
        across = "feature"
    else:
        across = "feature" if are_names else "rank"
    foreign = f"{words.OTHER}|{words.AXIS}|{words.TABLE_FIELD}|{words.DEVICE}|{words.A_FEATURE}"
    if across == "feature":
        foreign = f"{words.OTHER}|{words.RANK}|{words.STEP}"
    for at, head in zip(sizes, heads, strict=True):
        is_beside_others = len(heads) > 1 and is_a("batchsizes?", head)
        if head and (is_a(foreign, head) or (is_beside_others and across == "feature")):
            raise refuse(at, f"does not look like a {across}'s batch size; remove the column")
    if (
        across == "rank"
        and len(heads) > 1
        and any(is_a("batchsizes?|sizes?|bs", head) for head in heads)
    ):
        odd = next((at for at in sizes if not is_a(words.SIZE, grid.titles[at])), sizes[1])
        raise refuse(odd, "does not look like a rank's batch size; remove the column")
    return across


def _check_no_labels_among(grid: Grid, sizes: list[int], *, is_indexed: bool) -> None:
    """Numbers that count up may be pandas' labels, or may be sizes."""
    if len(grid.cells) < 2:
        return
    blocks = np.diff([-1, *np.flatnonzero(np.diff(grid.lines) > 1), len(grid.lines) - 1])
    if not is_indexed and len(blocks) > 2 and blocks.min() == blocks.max() > 1:
        raise UserError(
            f"line {grid.lines[blocks[0]]}: its {len(blocks):,} blocks of {blocks[0]:,} lines "
            f"could be steps. If they are, {ADD_STEPS}; if not, remove the lines between them"
        )
    top = [grid.texts[cell] for cell in grid.cells[0, sizes[:1000]]]
    if grid.header_line is None and counts_up(top) and (len(top) > 1 or not is_indexed):
        raise UserError(
            f"line {grid.lines[0]}: {','.join(top[:4])} could be rank numbers or sizes; "
            f"{ADD_A_HEADER}"
        )
    if is_indexed or len(sizes) < 2 or re.search(r"\d", grid.titles[sizes[0]]):
        return
    first, second = grid.top(sizes[0]), grid.top(sizes[1])
    if counts_up(first) or (len(first) > 3 and counts_up(first, 1)):
        raise UserError(
            f"{grid.place(0, sizes[0])}: {','.join(first[:4])} could be an index or sizes; "
            "title the column feature or rank, or as rank0 if it holds sizes"
        )
    is_grid = len(set(zip(first, second, strict=True))) == len(set(first)) * len(set(second))
    if len(sizes) == 3 and is_grid and len(first) >= 4 and "0" in second and len(set(second)) > 1:
        raise UserError(
            f"{grid.place(0, sizes[0])}: this column and the next could be feature and rank; "
            "if so, add the header feature,rank,batch_size"
        )
