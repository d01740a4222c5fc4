"""Splits text into its distinct texts, and a run of positions in them with one for each cell."""

import csv
import io
import operator
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count, islice, repeat

import numpy as np

from embbench.errors import UserError
from embbench.workload.draws import Ints

LINE_END = 1  # follows each line's cells. A blank cell is 0
_END_TEXT = "\0"  # which no text file holds
# pandas splits many lines quickly, but is slow to import and slow for each column.
_LINES_FOR_PANDAS = 100_000


def cells_of_text(text: str, delimiter: str) -> tuple[list[str], Ints]:
    content = text.encode()
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="\n")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        if content.count(b"\n") < _LINES_FOR_PANDAS:
            return cells_of_rows(reader)
        return _cells_of_many_lines(content, delimiter, max(1, *map(len, islice(reader, 100))))
    except csv.Error as error:
        raise UserError(f"line {reader.line_num}: {error}") from None


def cells_of_rows(rows: Iterable[list[str]]) -> tuple[list[str], Ints]:
    return _positions(chain.from_iterable(map(operator.iadd, rows, repeat([_END_TEXT]))))


def _positions(cells: Iterable[str]) -> tuple[list[str], Ints]:
    positions: dict[str, int] = defaultdict(count(2).__next__, {"": 0, _END_TEXT: LINE_END})
    flat = np.fromiter(map(positions.__getitem__, map(str.strip, cells)), np.int64)
    return list(positions), flat


def _cells_of_many_lines(content: bytes, delimiter: str, width: int) -> tuple[list[str], Ints]:
    import pandas as pd

    try:
        frame = pd.read_csv(
            io.BytesIO(content),
            sep=delimiter,
            names=range(width),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError as error:
        raise UserError(str(error).rpartition("error: ")[2].strip()) from None
    columns = [pd.factorize(frame[column].to_numpy()) for column in range(width)]
    texts, positions = _positions(chain.from_iterable(distinct for _, distinct in columns))
    cells = np.full((len(frame), width + 1), LINE_END, dtype=np.int64)
    for column, (codes, distinct) in enumerate(columns):
        cells[:, column], positions = positions[codes], positions[len(distinct) :]
    return texts, cells.ravel()
