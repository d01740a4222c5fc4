"""Finds the matrix among a table's titles, headers, labels and totals.

What could be read two ways is an error.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from embbench.errors import UserError, brief
from embbench.sources.size_tables.cell_numbers import NumberStyle, looks_numeric
from embbench.sources.size_tables.delimited import Row
from embbench.workload import values

_FEATURE = re.compile(r"(feature|table|key)s?(name|id|index|idx)?|name|featurerank")
_RANK = re.compile(r"(source|src)?ranks?(id|index|idx)?")
_SIZE = re.compile(r"batch(size)?s?|size|bs?|stride")
_INDEX = re.compile(r"|unnamed\d*|index|idx|id|no|row")
_TOTAL = re.compile(r"(grand)?total|sum|all")
_NOT_A_RANK = re.compile(
    r"rows|dims?|bag.*|zipf|mean|average|avg|std|min|max|numembeddings|embeddingdim"
)
_NO_VALUE = re.compile(r"nan|na|null|none|inf")
_ADD_A_HEADER = "A header such as feature,rank0,rank1 settles it"


@dataclass(frozen=True)
class SizeTable:
    matrix: values.Matrix
    names: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def _is(kind: re.Pattern[str], cell: str) -> bool:
    return bool(kind.fullmatch(re.sub(r"[\W_]", "", cell.lower())))


def _stands_for_a_number(cell: str) -> bool:
    """A number, or what a program or a spreadsheet prints for a missing one."""
    return looks_numeric(cell) or _is(_NO_VALUE, cell) or bool(re.fullmatch(r"#[A-Z/0]+[!?]", cell))


def _is_label_title(cell: str) -> bool:
    return _is(_FEATURE, cell) or _is(_INDEX, cell) or _is(_RANK, cell)


def read_rows(rows: list[Row], delimiter: str) -> SizeTable:
    if not rows:
        raise UserError("the file is empty")
    for number, row in enumerate(rows[:50]):
        columns = [_first_column(kind, row) for kind in (_FEATURE, _RANK, _SIZE)]
        found = [column for column in columns if column is not None]
        if len(found) == len(columns) and number + 1 < len(rows):
            return _long(rows[number + 1 :], len(row.cells), *found, delimiter=delimiter)
    header, body, skipped = _split_header(rows)
    notes = [
        f"line {row.line} ({brief(','.join(row.cells))}) was skipped as a title." for row in skipped
    ]
    return replace(_wide(header, body, delimiter), notes=notes)


def _first_column(kind: re.Pattern[str], row: Row) -> int | None:
    return next((column for column, cell in enumerate(row.cells) if _is(kind, cell)), None)


def _number(style: NumberStyle, row: Row, column: int) -> int:
    try:
        return style.read(row.cell(column))
    except UserError as error:
        raise UserError(f"{row.place(column)}: {error}") from None


def _long(
    rows: list[Row], width: int, feature: int, rank: int, size: int, *, delimiter: str
) -> SizeTable:
    style = NumberStyle((row.cell(size) for row in rows), delimiter)
    cells: dict[tuple[str, int], int] = {}
    for row in rows:
        number = re.fullmatch(r"[^\d-]*(\d{1,9})([.,]0+)?([eE]\+?0+)?", row.cell(rank))
        if not row.cell(feature) or not number:
            raise UserError(f"line {row.line}: {brief(row.cells)} lacks a feature or a rank number")
        if row.cell(width):
            raise UserError(
                f"{row.place(width)}: {row.cell(width)!r} is beyond the header; "
                "is a number split in two?"
            )
        key = (row.cell(feature), int(number[1]))
        if key in cells:
            raise UserError(
                f"line {row.line}: feature {key[0]}, rank {key[1]} is given a second time"
            )
        cells[key] = _number(style, row, size)
    features = list(dict.fromkeys(name for name, _ in cells))
    is_numbered = all(name.isdecimal() for name in features)
    if is_numbered:
        features.sort(key=int)
    rank_numbers = {number for _, number in cells}
    first_rank = 0 if 0 in rank_numbers else 1
    ranks = range(first_rank, max(rank_numbers) + 1)
    values.check_cells(len(features), len(ranks))
    try:
        matrix = [[cells[name, number] for number in ranks] for name in features]
    except KeyError as error:
        name, missing_rank = error.args[0]
        raise UserError(
            f"there is no line for feature {name}, rank {missing_rank}; write 0 for no samples"
        ) from None
    return SizeTable(values.matrix(matrix), () if is_numbered else tuple(features))


def _split_header(rows: list[Row]) -> tuple[Row | None, list[Row], list[Row]]:
    """The header if there is one, the data, and the titles above them."""
    width = max(len(row.cells) for row in rows[-3:])

    def is_header(row: Row) -> bool:
        return not any(map(_stands_for_a_number, row.cells)) or _is_numbered_header(row)

    def is_title(row: Row) -> bool:
        """Such as "Exported,2026", which is short and has a header below it."""
        below = rows[rows.index(row) + 1 :][:5]
        has_header = any(len(one.cells) >= width and is_header(one) for one in below)
        return len(row.cells) < width and not looks_numeric(row.cells[0]) and has_header

    above = list(takewhile(lambda row: is_header(row) or is_title(row), rows))
    if len(above) == len(rows):
        raise UserError(f"it holds no row of numbers; its last line is {brief(rows[-1].cells)}")
    body = rows[len(above) :]
    # Below the header there may be a line of units, or the name of pandas' index.
    candidates = [row for row in reversed(above) if len(row.cells) >= min(2, width)]
    header = max(
        candidates,
        key=lambda row: len([cell for cell in row.cells if cell.strip("-")]),
        default=None,
    )
    return header, body, [row for row in above if row is not header]


def _is_numbered_header(row: Row) -> bool:
    labels = list(takewhile(lambda cell: not looks_numeric(cell), row.cells))
    ranks = [cell for cell in row.cells[len(labels) :] if not _is(_TOTAL, cell)]
    is_counting = _counts_up(ranks, 0) or _counts_up(ranks, 1)
    return bool(labels) and all(map(_is_label_title, labels)) and is_counting


def _counts_up(cells: Sequence[str], first: int) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, first))


def _wide(header: Row | None, body: list[Row], delimiter: str) -> SizeTable:
    width = max(len(row.cells) for row in body)
    if header and len(header.cells) == width - 1 and all(len(row.cells) == width for row in body):
        _check_unnamed_first_column(header, body)
        header = Row(header.line, ["", *header.cells])  # as R writes row names
    _check_widths(header or body[0], body)
    labels, columns = _labels_and_sizes(header, body, width)
    if header is None:
        _check_unambiguous(body, labels, columns)
    style = NumberStyle((row.cell(column) for row in body for column in columns), delimiter)
    matrix = [[_number(style, row, column) for column in columns] for row in body]
    text_columns = [column for column in labels if not looks_numeric(body[0].cell(column))]
    names = _names(header, body, text_columns, columns[0])
    if names and len(matrix) > 1 and _is(_TOTAL, names[-1]):
        total_name, totals = names.pop(), matrix.pop()
        if totals != [sum(column) for column in zip(*matrix, strict=True)]:
            raise UserError(
                f"line {body[-1].line}: {total_name!r} is not the sum of the lines above it"
            )
    if header and any(_is(_RANK, header.cell(column)) for column in labels):  # a line per rank
        _check_distinct([row.cell(labels[-1]) for row in body], body)
        transposed = list(zip(*matrix, strict=True))
        titles = tuple(header.cell(column) for column in columns)
        return SizeTable(values.matrix(transposed), titles)
    _check_distinct(names, body)
    if header:
        matrix = _by_rank(header, columns, matrix)
    return SizeTable(values.matrix(matrix), tuple(names))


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
    titled = [column for column in text_columns if header and _is(_FEATURE, header.cell(column))]
    chosen = titled or [column for column in text_columns if column < first_size]
    return [row.cell(chosen[0]) for row in body] if chosen else []


def _check_unnamed_first_column(header: Row, body: list[Row]) -> None:
    first = [row.cells[0] for row in body]
    is_index = _counts_up(first, 0) or _counts_up(first, 1)
    holds_sizes = any(map(looks_numeric, first)) and not is_index
    if _is_label_title(header.cells[0]) or holds_sizes:
        raise UserError(_widths_differ(body[0], header))


def _is_label_column(header: Row | None, body: list[Row], column: int) -> bool:
    cells = [row.cell(column) for row in body]
    if not any(map(_stands_for_a_number, cells)) and any(cells):
        return not (header and re.fullmatch(r"(?i)(r|rank|gpu)?[ _]?\d+", header.cell(column)))
    if header is None or not _is_label_title(header.cell(column)):
        return False
    return bool(header.cell(column)) or (column == 0 and len(set(cells)) == len(cells))


def _check_unambiguous(body: list[Row], labels: list[int], columns: list[int]) -> None:
    """Without a header, counting cells may be pandas' labels or may be sizes."""
    if len(body) < 2:
        return
    top = [body[0].cell(column) for column in columns]
    first = [row.cell(columns[0]) for row in body]
    if _counts_up(top, 0) and (len(top) > 1 or not labels):
        raise UserError(
            f"line {body[0].line}: {','.join(top[:4])} could be rank numbers or sizes. "
            f"{_ADD_A_HEADER}"
        )
    could_be_index = _counts_up(first, 0) or (len(first) > 3 and _counts_up(first, 1))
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
        if name in seen or not name or _is_numbered_header(row):
            advice = "; a long table needs the header feature,rank,batch_size"
            raise UserError(f"line {row.line}: the name {name!r} is empty or repeated{advice}")
        seen.add(name)


def _by_rank(header: Row, columns: list[int], matrix: list[list[int]]) -> list[list[int]]:
    """Without a total column, and in the order of the header's rank numbers."""
    titles = [header.cell(column) for column in columns]
    if len(titles) > 1 and _is(_TOTAL, titles[-1]):
        if any(row[-1] != sum(row[:-1]) for row in matrix):
            raise UserError(
                f"{header.place(columns[-1])}: {titles[-1]!r} "
                "is not the sum of the columns before it"
            )
        titles.pop()
    numbers = [re.search(r"\d{1,9}", title) for title in titles]
    # Beside "batch_size", no other column is a rank.
    has_one_rank = any(_is(_SIZE, title) for title in titles)
    are_numbered = any(numbers)
    for column, title, number in zip(columns, titles, numbers, strict=False):
        is_something_else = _is(_NOT_A_RANK, title) or _is(_RANK, title)
        is_extra = has_one_rank and not _is(_SIZE, title)
        lacks_number = are_numbered and not number
        if is_something_else or is_extra or lacks_number:
            raise UserError(
                f"{header.place(column)}: {title!r} does not look like a rank's batch size; "
                "remove it"
            )
    rank_numbers = [int(number[0]) for number in numbers if number]
    order = list(range(len(titles)))
    if len(set(rank_numbers)) == len(titles):
        order.sort(key=lambda position: rank_numbers[position])
    return [[row[position] for position in order] for row in matrix]
