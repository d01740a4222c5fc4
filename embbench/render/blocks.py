"""The parts that every view is made of, and a view: a result's blocks by their role.

Each output format draws them in its own way, and their text stays text.
"""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, get_args

from embbench.units import significant

Heat = Literal["cold", "cool", "warm", "hot"]
Tone = Literal["plain", "strong", "faint", "good", "warning", "bad", "command", Heat]

T = TypeVar("T")
Row = dict[str, Any]  # of a result as CSV, or as a frame


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"
    is_footnote: bool = False  # in a terminal, no blank line parts it from what is above


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[list[str | Text]]
    notes: list[str] = field(default_factory=list)


Block = Text | Table
# One row of a table, by column. A plain title is a column of numbers, and None is an empty cell.
Cells = Mapping[str | Column, str | Text | int | None]


def table_of(title: str, rows: Iterable[Cells], notes: Iterable[str] = ()) -> Table:
    """Each column is declared once, beside its cell. One that is empty in every row is left out."""
    rows = list(rows)
    keys = dict.fromkeys(key for row in rows for key in row)
    filled = [key for key in keys if any(row.get(key) not in (None, "") for row in rows)]
    return Table(
        title,
        [Column(key) if isinstance(key, str) else key for key in filled],
        [[_cell(row.get(key)) for key in filled] for row in rows],
        list(notes),
    )


def _cell(value: str | Text | int | None) -> str | Text:
    return f"{value:,}" if isinstance(value, int) else value or ""


def capped_table(
    title: str, groups: Collection[Sequence[Cells]], most_rows: int, notes: Iterable[str] = ()
) -> Table:
    """The groups share the rows evenly. Each has its largest first."""
    shown, count = max(1, most_rows // (len(groups) or 1)), max(map(len, groups), default=0)
    if shown < count:
        title += f" (the top {shown} of {count:,})"
    return table_of(title, (row for rows in groups for row in rows[:shown]), notes)


def with_rows(*tables: Table) -> list[Table]:
    """So that no view need ask whether a table has anything to show."""
    return [table for table in tables if table.rows]


def shaded(count: int, most: int) -> Text:
    """A cell of a heat map, in which `most` is the largest count."""
    heats = get_args(Heat)
    return Text(f"{count:,}", heats[(count * len(heats) - 1) // most] if count else "plain")


def if_known(show: Callable[[T], str], value: T | None) -> str:
    return "" if value is None else show(value)


def ratio_interval(low: float | None, high: float | None, digits: int = 3) -> str:
    if low is None or high is None:
        return ""
    return f"{significant(low, digits)} - {significant(high, digits)}"


def cut_note(shown: int, count: int, which: str) -> list[str]:
    if shown >= count:
        return []
    return [f"The {shown} {which} are shown; --format json has all {count:,}."]


def warnings(texts: Iterable[str]) -> list[Text]:
    return [Text(text, "warning") for text in texts]


def as_text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(cell)


def label_column(title: str) -> Column:
    return Column(title, numeric=False)


def printable(text: str) -> str:
    """Control characters spelt out, so that no stored name can move the cursor or start a line in a
    CI log.
    """
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


@dataclass(frozen=True)
class View:
    results: Sequence[Block]
    conclusion: Sequence[Text] = ()
    notes: Sequence[Text] = ()  # that qualify the results
    background: Sequence[Block] = ()
    title: str = ""
    verdict: Sequence[Text] = ()  # of a gate: a page's first line, and a log's last
    fits_a_screen: bool = False  # so its conclusion stays in sight at the top

    def answer_last(self) -> list[Block]:
        """For a terminal or a log, whose end is what stays in sight."""
        notes = [replace(note, is_footnote=True) for note in self.notes]
        if self.fits_a_screen:
            return [*self.conclusion, *self.results, *notes, *self.background]
        return [*self.background, *self.results, *notes, *self.conclusion, *self.verdict]

    def answer_first(self) -> list[Block]:
        """For a page."""
        return [*self.verdict, *self.conclusion, *self.results, *self.notes, *self.background]
