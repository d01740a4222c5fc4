"""Rows as CSV that is safe to open in a spreadsheet."""

from collections.abc import Sequence
from typing import Any

from embbench.render.blocks import printable
from embbench.render.view import Row


def to_csv(rows: Sequence[Row]) -> str:
    import pandas  # slow to import, and needed by no other format

    cells = [{name: _inert(value) for name, value in row.items()} for row in rows]
    return pandas.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    value = printable(value)
    return "'" + value if value.lstrip().startswith(("=", "+", "-", "@", "::")) else value
