"""Refuses a table that is far past a limit in one quick pass, which keeps none of its lines.

One that is only just past is small enough to be read, and is refused when its shape is known.
"""

import re
from collections.abc import Iterator
from itertools import chain, islice

from embbench.errors import UserError
from embbench.sources.size_tables.cell_numbers import looks_numeric
from embbench.sources.size_tables.delimited import split_lines
from embbench.sources.size_tables.titles import A_FEATURE, A_RANK, FEATURE, RANK, SIZE, is_a
from embbench.workload.values import MAX_CELLS, MAX_FEATURES

# Titles and labels are looked for in the table's top left corner.
_TOP_LINES, LEFT_CELLS = 50, 200
# What may hold numbers but no sizes: lines of statistics, and the columns of an index and a total.
_OTHER_LINES, _OTHER_COLUMNS = 100, 2
_TOO_MANY_FEATURES = f"it has more features than the limit of {MAX_FEATURES:,}"
_TOO_MANY_CELLS = f"it has more sizes than the limit of {MAX_CELLS:,} matrix cells"


def check_size(text: str, delimiter: str) -> None:
    written = split_lines(text, delimiter)
    lines = (cells for _, cells in written if any(cells) and not cells[0].startswith("#"))
    top = list(islice(lines, _TOP_LINES))
    corner = [cells[:LEFT_CELLS] for cells in top]
    for number, titles in enumerate(corner):
        if all(any(is_a(kind, title) for title in titles) for kind in (FEATURE, RANK, SIZE)):
            # Counting both leaves out blank lines, and delimiters that only align the cells.
            cells = min(text.count("\n"), text.count(delimiter) // (len(top[number]) - 1))
            if cells - _OTHER_LINES > MAX_CELLS:
                raise UserError(_TOO_MANY_CELLS)
            column = [is_a(FEATURE, title) for title in titles].index(True)
            _check_long(chain(top[number + 1 :], lines), column)
            return
    if top:
        sizes_in_a_line = sum(map(looks_numeric, top[-1][:MAX_FEATURES])) - _OTHER_COLUMNS
        _check_wide(chain(top, lines), max(1, sizes_in_a_line), _may_have_a_line_per_rank(corner))


def _check_long(lines: Iterator[list[str]], feature_column: int) -> None:
    features = set()
    for count, cells in enumerate(lines, 1):
        if feature_column < len(cells):
            features.add(cells[feature_column].strip())
        if len(features) > MAX_FEATURES:
            raise UserError(_TOO_MANY_FEATURES)
        if count > MAX_CELLS:
            raise UserError(_TOO_MANY_CELLS)


def _check_wide(lines: Iterator[list[str]], sizes_in_a_line: int, may_be_ranks: bool) -> None:
    for count, _ in enumerate(lines, -_OTHER_LINES):
        if count > MAX_FEATURES and not may_be_ranks:
            raise UserError(_TOO_MANY_FEATURES)
        if count * sizes_in_a_line > MAX_CELLS:
            raise UserError(_TOO_MANY_CELLS)


def _may_have_a_line_per_rank(corner: list[list[str]]) -> bool:
    """Whether anything says so: a column of ranks, or columns that are named as features."""

    def is_in(kind: re.Pattern[str], cells: list[str]) -> bool:
        return any(is_a(kind, cell) for cell in cells)

    headers = [cells for cells in corner if not any(map(looks_numeric, cells))]
    return (
        is_in(A_RANK, corner[-1])
        or any(is_in(RANK, cells) for cells in corner)
        or any(is_in(A_FEATURE, cells) for cells in headers)
    )
