"""Delimited text as rows of cells that know where they came from."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from embbench.errors import UserError
from embbench.workload.values import MAX_CELLS

_SNIFFED_ROWS = 200
_MAX_FIELDS = 4 * MAX_CELLS  # a long table spends three on each matrix cell


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]  # without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def place(self, column: int) -> str:
        return f"line {self.line}, column {column + 1}"


def split_rows(text: str) -> tuple[list[Row], str]:
    """The rows that hold anything, and the delimiter."""
    text = text.translate({0xA0: " ", 0x202F: " ", 0x2009: " ", 0x200B: None, 0xFEFF: None})
    if sum(map(text.count, ",;\t|\n")) > _MAX_FIELDS:
        raise UserError(f"it has more cells than fit the limit of {MAX_CELLS:,} matrix cells")
    if hint := re.match(r'"?sep=(.)"?[^\n]*', text):
        return list(_rows(text[hint.end() :], hint[1])), hint[1]
    delimiter = max("\t;|,", key=lambda mark: _splits(text, mark))
    if not _splits(text, delimiter):
        delimiter = " " if _is_space_separated(text) else ","
    return list(_rows(text, delimiter)), delimiter


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [
                cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip()
                for cell in raw
            ]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not re.match(r"#+ +[^\d\s]", cells[0]):  # a comment, unlike #DIV/0!
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise UserError(f"line {reader.line_num}: {error}") from None


def _splits(text: str, delimiter: str) -> int:
    """How many of the first rows with a digit in them the delimiter splits."""
    if delimiter not in text:
        return 0
    try:
        rows = list(islice(_rows(text, delimiter), _SNIFFED_ROWS))
    except UserError:
        return 0
    return sum(len(row.cells) > 1 and bool(re.search(r"\d", "".join(row.cells))) for row in rows)


def _is_space_separated(text: str) -> bool:
    """As numpy.savetxt writes, and unlike one column of numbers such as 1 024."""
    lines = [line.split() for line in text.strip().splitlines()[-_SNIFFED_ROWS:] if line.strip()]
    return (
        bool(lines)
        and len(lines[-1]) > 1
        and sum(len(line) == len(lines[-1]) for line in lines) > len(lines) / 2
    )
