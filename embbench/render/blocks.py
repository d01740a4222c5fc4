"""The parts that every view is made of, and a view: a result's blocks by their role.

Each output format draws them in its own way, and their text stays text.
"""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, TypeVar, get_args

from embbench.lists import distinct, grouped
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


class Label(str):
    """The title of a column of words. A plain title is that of a column of numbers."""


BACKEND, PHASE, CASE = map(Label, ("backend", "phase", "case"))


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Text]]
    notes: list[str]


Block = Text | Table
Cell = str | Text | int | None  # None is an empty one
Cells = Mapping[str, Cell]  # one row of a table, by column


def table_of(
    title: str,
    rows: Iterable[Cells],
    notes: Iterable[str] = (),
    most: int | None = None,
    shared_by: Sequence[str] = (),
) -> Table:
    """Each column is declared once, beside its cell. One that is empty in every row is left out.

    Of rows that come largest first, it keeps the `most`. Those that agree in the columns
    `shared_by` are a group, and each group gets an even share.
    """
    groups = grouped(rows, lambda row: tuple(map(row.get, shared_by))).values()
    count = max(map(len, groups), default=0)
    shown = max(1, most // len(groups)) if most and groups else count
    if shown < count:
        title += f" (the top {shown} of {count:,})"
    rows = [row for group in groups for row in group[:shown]]
    columns = [
        key for key in distinct(chain(*rows)) if any(row.get(key) not in (None, "") for row in rows)
    ]
    cells = [[_cell(row.get(key)) for key in columns] for row in rows]
    return Table(title, columns, cells, list(notes))


def _cell(value: Cell) -> Text:
    if isinstance(value, Text):
        return value
    return Text(f"{value:,}" if isinstance(value, int) else value or "")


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
