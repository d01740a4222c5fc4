"""The parts that every view is made of.

Each output format draws them in its own way, and their text stays text.
"""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

Tone = Literal["plain", "strong", "faint", "good", "warning", "bad", "command"]


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"
    is_footnote: bool = False  # in a terminal, no blank line parts it from what is above


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True
    expendable: int = 0  # where a line is too narrow, the highest number goes first


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[list[str | Text]]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Grid:
    """Numbers shaded by their size."""

    title: str
    row_labels: list[str]
    column_labels: list[str]
    values: list[list[float]]
    notes: list[str] = field(default_factory=list)


Block = Text | Table | Grid


def as_text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(cell)


def label_column(title: str, expendable: int = 0) -> Column:
    return Column(title, numeric=False, expendable=expendable)


def without_columns(table: Table, titles: Collection[str]) -> Table:
    kept = [n for n, column in enumerate(table.columns) if column.title not in titles]
    return replace(
        table,
        columns=[table.columns[n] for n in kept],
        rows=[[row[n] for n in kept] for row in table.rows],
    )


def printable(text: str) -> str:
    """Control characters spelt out, so that no stored name can move the cursor or start a line in a
    CI log.
    """
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


def grid_as_table(grid: Grid) -> Table:
    rows: list[list[str | Text]] = [
        [label, *(f"{value:,.0f}" for value in row)]
        for label, row in zip(grid.row_labels, grid.values, strict=True)
    ]
    return Table(
        grid.title, [label_column("feature"), *map(Column, grid.column_labels)], rows, grid.notes
    )
