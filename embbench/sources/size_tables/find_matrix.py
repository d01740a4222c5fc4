"""Finds the matrix among a table's titles, headers, labels and totals.

What could be read two ways is an error.
"""

import re
from dataclasses import replace
from itertools import takewhile

from embbench.errors import UserError, brief
from embbench.notes.inputs import InputNote
from embbench.sources.size_tables.cell_numbers import looks_numeric
from embbench.sources.size_tables.delimited import Row
from embbench.sources.size_tables.limits import LEFT_CELLS
from embbench.sources.size_tables.long_form import read_long
from embbench.sources.size_tables.table import SizeTable
from embbench.sources.size_tables.titles import (
    FEATURE,
    RANK,
    SIZE,
    is_a,
    is_numbered_header,
    stands_for_a_number,
    statistics_among,
)
from embbench.sources.size_tables.wide_form import read_wide


def read_rows(rows: list[Row], delimiter: str) -> SizeTable:
    if not rows:
        raise UserError("the file is empty")
    for number, row in enumerate(rows[:50]):
        columns = [_first_column(kind, row) for kind in (FEATURE, RANK, SIZE)]
        found = [column for column in columns if column is not None]
        if len(found) == len(columns) and number + 1 < len(rows):
            return read_long(rows[number + 1 :], len(row.cells), *found, delimiter=delimiter)
    header, body, skipped = _split_header(rows)
    notes = [
        f"line {row.line} ({brief(','.join(row.cells))}) was skipped as a title." for row in skipped
    ]
    labelled = [(row, _label_of(row)) for row in body]
    statistics = statistics_among([label for _, label in labelled])
    for row, label in labelled:
        if label in statistics:
            notes.append(f"line {row.line} ({brief(label)}) was skipped as a statistic.")
    if not (body := [row for row, label in labelled if label not in statistics]):
        raise UserError("it holds statistics, but no batch sizes")
    table = read_wide(header, body, delimiter)
    return replace(
        table, notes=[InputNote.SIZE_TABLE.note(sentence=note) for note in notes] + table.notes
    )


def _label_of(row: Row) -> str:
    """It may stand behind an index, or behind the sizes."""
    return next((cell for cell in row.cells if cell and not looks_numeric(cell)), "")


def _first_column(kind: re.Pattern[str], row: Row) -> int | None:
    titles = enumerate(row.cells[:LEFT_CELLS])
    return next((column for column, title in titles if is_a(kind, title)), None)


def _split_header(rows: list[Row]) -> tuple[Row | None, list[Row], list[Row]]:
    """The header if there is one, the data, and the titles above them."""
    width = max(len(row.cells) for row in rows[-3:])

    def is_header(row: Row) -> bool:
        return not any(map(stands_for_a_number, row.cells)) or is_numbered_header(row)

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
