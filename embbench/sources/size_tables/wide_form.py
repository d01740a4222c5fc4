"""A table with a line for each feature, or for each rank."""

import re
from dataclasses import replace
from itertools import takewhile

from embbench.errors import UserError, brief
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.size_tables.cell_numbers import NumberStyle, looks_numeric
from embbench.sources.size_tables.delimited import Row
from embbench.sources.size_tables.table import SizeTable, number_at
from embbench.sources.size_tables.titles import (
    A_FEATURE,
    A_RANK,
    FEATURE,
    NOT_A_RANK,
    PLACE,
    RANK,
    SIZE,
    TOTAL,
    counts_up,
    is_a,
    is_label_title,
    is_numbered_header,
    stands_for_a_number,
    statistics_among,
)
from embbench.workload import values

_ADD_A_HEADER = "A header such as feature,rank0,rank1 settles it"


def read_wide(header: Row | None, body: list[Row], delimiter: str) -> SizeTable:
    width = max(len(row.cells) for row in body)
    if header and len(header.cells) == width - 1 and all(len(row.cells) == width for row in body):
        _check_unnamed_first_column(header, body)
        header = Row(header.line, ["", *header.cells])  # as R writes row names
    _check_widths(header or body[0], body)
    labels, columns = _labels_and_sizes(header, body, width)
    if header is None:
        _check_unambiguous(body, labels, columns)
    elif not labels:
        _check_first_column_is_no_index(header, body, columns)
    _check_limits(header, body, labels, columns)
    style = NumberStyle((row.cell(column) for row in body for column in columns), delimiter)
    matrix = [[number_at(style, row, column) for column in columns] for row in body]
    total_names = [body[-1].cell(column) for column in labels if is_a(TOTAL, body[-1].cell(column))]
    if total_names and len(matrix) > 1:
        totals = matrix.pop()
        if totals != [sum(column) for column in zip(*matrix, strict=True)]:
            raise UserError(
                f"line {body[-1].line}: {total_names[0]!r} is not the sum of the lines above it"
            )
        body = body[:-1]
    notes = _last_line_notes(body, matrix)
    text_columns = [column for column in labels if not looks_numeric(body[0].cell(column))]
    names = _names(header, body, text_columns, columns[0])
    titles = [header.cell(column) for column in columns] if header else []
    rank_column = _column_of_ranks(header, body, labels, columns)
    has_feature_columns = any(is_a(A_FEATURE, title) for title in titles)
    if rank_column is not None or (has_feature_columns and not names):
        return replace(_transposed(header, body, rank_column, columns, matrix), notes=_typed(notes))
    _check_distinct(names, body)
    if header:
        matrix = _by_rank(header, columns, matrix)
    label_titles = [header.cell(column) for column in labels] if header else []
    has_feature_lines = bool(names) and any(is_a(FEATURE, title) for title in label_titles)
    if len(titles) > 1 and not has_feature_lines and not re.search(r"\d", "".join(titles)):
        if place := next((title for title in label_titles if is_a(PLACE, title)), None):
            raise UserError(
                f"its lines are by {place!r}; if each is a rank, title that column rank"
            )
        notes.append(
            f"the columns {brief(titles)} were read as ranks; if they are features, "
            "number the lines in a first column titled rank."
        )
    return SizeTable(values.matrix(matrix), tuple(names), _typed(notes))


def _check_limits(
    header: Row | None, body: list[Row], labels: list[int], columns: list[int]
) -> None:
    """Before the numbers are parsed, which is what takes the time."""
    lines = len(body) - any(is_a(TOTAL, body[-1].cell(column)) for column in labels)
    titles = [header.cell(column) for column in columns] if header else []
    width = len(columns) - any(is_a(TOTAL, title) for title in titles[-1:])
    has_names = not all(looks_numeric(body[0].cell(column)) for column in labels)
    has_feature_columns = not has_names and any(is_a(A_FEATURE, title) for title in titles)
    if has_feature_columns or _column_of_ranks(header, body, labels, columns) is not None:
        values.check_cells(width, lines)
    else:
        values.check_cells(lines, width)


def _last_line_notes(body: list[Row], matrix: list[list[int]]) -> list[str]:
    """Under any name or none, a last line of sums or averages looks like the others."""
    *above, last = matrix
    if len(above) < 2 or len(last) < 2 or all(row == last for row in above):
        return []
    sums = [sum(column) for column in zip(*above, strict=True)]
    is_mean = all(
        abs(size - total / len(above)) < 1 for size, total in zip(last, sums, strict=True)
    )
    if not is_mean and last != sums:
        return []
    what = "average" if is_mean else "sum"
    return [f"line {body[-1].line} is the {what} of those above it, yet is read as sizes."]


def _column_of_ranks(
    header: Row | None, body: list[Row], labels: list[int], columns: list[int]
) -> int | None:
    """In a table with a line for each rank."""
    titled = [column for column in labels if header and is_a(RANK, header.cell(column))]
    named = [column for column in labels if all(is_a(A_RANK, row.cell(column)) for row in body)]
    if not titled and not named:
        return None
    column = (titled or named)[-1]
    if header and any(is_a(A_RANK, header.cell(one)) for one in columns):
        if not titled:  # features that happen to be named so
            return None
        raise UserError(
            f"{header.place(column)}: both {header.cell(column)!r} and the columns of sizes are "
            "ranks; remove it"
        )
    titles = [header.cell(one) for one in labels] if header else []
    # Ranks have names too.
    are_features = any(is_a(FEATURE, title) and title.lower() != "name" for title in titles)
    return None if are_features and not titled else column


def _transposed(
    header: Row | None,
    body: list[Row],
    rank_column: int | None,
    columns: list[int],
    matrix: list[list[int]],
) -> SizeTable:
    ranks = [str(row.line) if rank_column is None else row.cell(rank_column) for row in body]
    _check_distinct(ranks, body)
    numbers = [int(found[0]) for rank in ranks if (found := re.search(r"\d{1,9}", rank))]
    if len(set(numbers)) == len(ranks):
        matrix = [row for _, row in sorted(zip(numbers, matrix, strict=True))]
    if header is None:
        return SizeTable(values.matrix(list(zip(*matrix, strict=True))))
    titles = [header.cell(column) for column in columns]
    matrix = _without_total_column(header, columns, matrix)
    statistics = statistics_among(titles)
    for column, title in zip(columns, titles, strict=True):
        if title in statistics or is_a(PLACE, title):
            raise UserError(f"{header.place(column)}: {title!r} is no feature; remove it")
    return SizeTable(
        values.matrix(list(zip(*matrix, strict=True))), tuple(titles[: len(matrix[0])])
    )


def _check_first_column_is_no_index(header: Row, body: list[Row], columns: list[int]) -> None:
    title, first = header.cell(columns[0]), [row.cell(columns[0]) for row in body]
    is_counting = counts_up(first, 0) or (len(first) > 3 and counts_up(first, 1))
    if is_counting and len(body) > 1 and len(columns) > 1 and not re.search(r"\d", title):
        raise UserError(
            f"{header.place(columns[0])}: {title!r} counts up, so it could number ranks or "
            "features; title it rank or feature"
        )


def _without_total_column(
    header: Row, columns: list[int], matrix: list[list[int]]
) -> list[list[int]]:
    title = header.cell(columns[-1])
    if len(columns) < 2 or not is_a(TOTAL, title):
        return matrix
    if any(row[-1] != sum(row[:-1]) for row in matrix):
        raise UserError(
            f"{header.place(columns[-1])}: {title!r} is not the sum of the columns before it"
        )
    return [row[:-1] for row in matrix]


def _check_widths(first: Row, body: list[Row]) -> None:
    for row in body:
        if len(row.cells) > len(first.cells):
            raise UserError(_widths_differ(row, first))
        if len(row.cells) < len(first.cells):
            advice = "if a cell is empty, write 0 for no samples"
            raise UserError(f"{_widths_differ(row, first)}; {advice}")


def _widths_differ(row: Row, other: Row) -> str:
    return (
        f"line {row.line} has {len(row.cells)} cells, but line {other.line} has {len(other.cells)}"
    )


def _labels_and_sizes(
    header: Row | None, body: list[Row], width: int
) -> tuple[list[int], list[int]]:
    """The columns that hold labels, and those that hold sizes. Empty ones are neither."""
    rows = [header, *body] if header else body
    used = [column for column in range(width) if any(row.cell(column) for row in rows)]
    labels = list(takewhile(lambda column: _is_label_column(header, body, column), used[:-1]))
    if header:
        # A name or a remark may also stand behind the sizes, under a title that is no rank's.
        for column in used[len(labels) + 1 :]:
            is_titled_in_words = re.fullmatch(r"\D+", header.cell(column))
            if is_titled_in_words and _is_label_column(header, body, column):
                labels.append(column)
    return labels, [column for column in used if column not in labels]


def _names(
    header: Row | None, body: list[Row], text_columns: list[int], first_size: int
) -> list[str]:
    titled = [column for column in text_columns if header and is_a(FEATURE, header.cell(column))]
    chosen = titled or [column for column in text_columns if column < first_size]
    return [row.cell(chosen[0]) for row in body] if chosen else []


def _check_unnamed_first_column(header: Row, body: list[Row]) -> None:
    first = [row.cells[0] for row in body]
    is_index = counts_up(first, 0) or counts_up(first, 1)
    holds_sizes = any(map(looks_numeric, first)) and not is_index
    if is_label_title(header.cells[0]) or holds_sizes:
        raise UserError(_widths_differ(body[0], header))


def _is_label_column(header: Row | None, body: list[Row], column: int) -> bool:
    cells = [row.cell(column) for row in body]
    if not any(map(stands_for_a_number, cells)) and any(cells):
        return not (header and re.fullmatch(r"(?i)(r|rank|gpu)?[ _]?\d+", header.cell(column)))
    if header is None or not is_label_title(header.cell(column)):
        return False
    return bool(header.cell(column)) or (column == 0 and len(set(cells)) == len(cells))


def _check_unambiguous(body: list[Row], labels: list[int], columns: list[int]) -> None:
    """Without a header, counting cells may be pandas' labels or may be sizes."""
    if len(body) < 2:
        return
    top = [body[0].cell(column) for column in columns]
    first = [row.cell(columns[0]) for row in body]
    if counts_up(top, 0) and (len(top) > 1 or not labels):
        raise UserError(
            f"line {body[0].line}: {','.join(top[:4])} could be rank numbers or sizes. "
            f"{_ADD_A_HEADER}"
        )
    could_be_index = counts_up(first, 0) or (len(first) > 3 and counts_up(first, 1))
    if could_be_index and len(columns) > 1 and not labels:
        raise UserError(
            f"column {columns[0] + 1}: {','.join(first[:4])} could be an index or sizes. "
            f"{_ADD_A_HEADER}"
        )
    if len(columns) == 3 and len(body) >= 4:
        second = [row.cell(columns[1]) for row in body]
        pairs = set(zip(first, second, strict=True))
        is_grid = len(pairs) == len(body) == len(set(first)) * len(set(second))
        if is_grid and "0" in second:
            raise UserError(
                "columns 1 and 2 could be feature and rank; "
                "if so, add the header feature,rank,batch_size"
            )


def _check_distinct(names: list[str], body: list[Row]) -> None:
    seen = set()
    for name, row in zip(names, body, strict=False):
        if name in seen or not name or is_numbered_header(row):
            advice = "; a long table needs the header feature,rank,batch_size"
            raise UserError(f"line {row.line}: the name {name!r} is empty or repeated{advice}")
        seen.add(name)


def _by_rank(header: Row, columns: list[int], matrix: list[list[int]]) -> list[list[int]]:
    """Without a total column, and in the order of the header's rank numbers."""
    matrix = _without_total_column(header, columns, matrix)
    titles = [header.cell(column) for column in columns[: len(matrix[0])]]
    numbers = [re.search(r"\d{1,9}", title) for title in titles]
    # Beside "batch_size", no other column is a rank.
    has_one_rank = any(is_a(SIZE, title) for title in titles)
    are_numbered, statistics = any(numbers), statistics_among(titles)
    for column, title, number in zip(columns, titles, numbers, strict=False):
        is_something_else = any(is_a(kind, title) for kind in (NOT_A_RANK, RANK, PLACE, A_FEATURE))
        is_extra = has_one_rank and not is_a(SIZE, title)
        lacks_number = are_numbered and not number
        if is_something_else or is_extra or lacks_number or title in statistics:
            raise UserError(
                f"{header.place(column)}: {title!r} does not look like a rank's batch size; "
                "remove it"
            )
    rank_numbers = [int(number[0]) for number in numbers if number]
    order = list(range(len(titles)))
    if len(set(rank_numbers)) == len(titles):
        order.sort(key=lambda position: rank_numbers[position])
    return [[row[position] for position in order] for row in matrix]


def _typed(sentences: list[str]) -> list[Note]:
    return [InputNote.SIZE_TABLE.note(sentence=sentence) for sentence in sentences]
