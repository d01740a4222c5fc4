"""Delimited text as rows of cells that know where they came from."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from embbench.errors import UserError

_DELIMITERS = "\t;|,"  # a tie goes to the first, since commas also stand inside numbers
_SNIFFED_ROWS = 200
_SNIFFED_CHARACTERS = 20_000
_COMMENT = re.compile(r"#+ +[^\d\s]")  # unlike #DIV/0!
# Spreadsheets group digits with no-break and thin spaces; pasted text brings zero-width ones.
_PLAIN_SPACES = {0xA0: " ", 0x202F: " ", 0x2009: " ", 0x200B: None, 0xFEFF: None}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]  # without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def place(self, column: int) -> str:
        return f"line {self.line}, column {column + 1}"


def with_delimiter(text: str) -> tuple[str, str]:
    """The table's text, and its delimiter."""
    text = unicodedata.normalize("NFC", text.translate(_PLAIN_SPACES))
    if hint := re.match(r'"?sep=(.)"?[^\n]*', text):  # Excel's way to state the delimiter
        return text[hint.end() :], hint[1]
    return text, _delimiter(text)


def split_lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number, and its cells as they are written."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"line {reader.line_num}: {error}") from None


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything."""
    for line, raw in split_lines(text, delimiter):
        cells = list(map(str.strip, raw))
        while cells and not cells[-1]:
            cells.pop()
        if cells and not _COMMENT.match(cells[0]):
            yield Row(line, cells)


def _lines(text: str) -> Iterator[str]:
    """io.StringIO would take four bytes for each character."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="\n")


def _delimiter(text: str) -> str:
    from clevercsv.consistency import ConsistencyDetector  # slow to import
    from clevercsv.dialect import SimpleDialect

    # Comments and most titles are left out: their punctuation says nothing about the table.
    lines = _lines(text)
    numbered = (line for line in lines if re.search(r"\d", line) and not _COMMENT.match(line))
    sample = "".join(islice(numbered, _SNIFFED_ROWS))[:_SNIFFED_CHARACTERS]
    dialects = [SimpleDialect(mark, '"', "") for mark in _DELIMITERS if mark in sample]
    if not dialects:
        return " " if _is_space_separated(text) else ","
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(sample, dialects)
    return str(max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter)


def _is_space_separated(text: str) -> bool:
    """As numpy.savetxt writes, and unlike one column of numbers such as 1 024."""
    last_lines = text.strip().rsplit("\n", _SNIFFED_ROWS)[-_SNIFFED_ROWS:]
    widths = [len(line.split()) for line in last_lines if line.strip()]
    if not widths or widths[-1] == 1:
        return False
    return widths.count(widths[-1]) > len(widths) / 2
