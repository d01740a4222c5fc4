"""Markdown, CSV and logs, in which a user's names stay text to whatever reads them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from embbench.render.blocks import Block, Label, Row, Table, Text, printable

_LINE_COMMAND = re.compile(r"^([^\S\n]*)(?=::)", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"##(?=(vso)?\[)")
# The second # in a way that the format's reader takes for the same character.
_ESCAPED_HASH = {"json": r"\u0023", "html": "&#35;"}


def inert(text: str, output_format: str = "table") -> str:
    """Keeps a user's names from being taken for commands by the CI system that reads a log.

    GitHub Actions obeys a line that starts with `::`, and `##[` anywhere. Azure obeys `##vso[`.
    """
    escaped = "#" + _ESCAPED_HASH.get(output_format, r"\#")
    return _INLINE_COMMAND.sub(lambda _: escaped, _LINE_COMMAND.sub(r"\1\\", text))


def to_markdown(blocks: Iterable[Block]) -> str:
    """As GitHub reads it."""
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Table):
        return _table(block)
    if block.tone == "command":
        return f"    {printable(block.text)}"  # an indented code block, which no text can close
    return re.sub(r"^(\d*)([-+.)] |#)", r"\1\\\2", _cell(block))


def _table(table: Table) -> str:
    rows: list[Iterable[str]] = [
        map(_escaped, table.columns),
        ["---" if isinstance(column, Label) else "---:" for column in table.columns],
        *(map(_cell, row) for row in table.rows),
    ]
    lines = "\n".join("| " + " | ".join(row) + " |" for row in rows)
    return "\n\n".join([f"### {_escaped(table.title)}", lines, *map(_escaped, table.notes)])


def _cell(text: Text) -> str:
    escaped = _escaped(text.text).strip()
    return f"**{escaped}**" if text.tone in ("strong", "bad") and escaped else escaped


def _escaped(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # GitHub links mentions, issue numbers and addresses even when escaped; an empty comment breaks
    # them up.
    return re.sub(r"(@|#(?=\d)|:(?=//)|www(?=\.))", r"\1<!-- -->", text)


def to_csv(rows: Sequence[Row]) -> str:
    """Safe to open in a spreadsheet."""
    import pandas  # slow to import, and needed by no other format

    cells = [{name: _as_data(value) for name, value in row.items()} for row in rows]
    return pandas.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")


def _as_data(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    value = printable(value)
    return "'" + value if value.lstrip().startswith(("=", "+", "-", "@", "::")) else value
