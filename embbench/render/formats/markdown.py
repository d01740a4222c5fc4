"""Blocks as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable

from embbench.render.blocks import Block, Grid, Table, Text, as_text, grid_as_table, printable


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Text) and block.tone == "command":
        return f"    {printable(block.text)}"  # an indented code block, which no text can close
    if isinstance(block, Text):
        return re.sub(r"^(\d*)([-+.)] |#)", r"\1\\\2", _cell(block))
    return _table(grid_as_table(block) if isinstance(block, Grid) else block)


def _table(table: Table) -> str:
    rows = [
        [_escaped(column.title) for column in table.columns],
        ["---:" if column.numeric else "---" for column in table.columns],
        *([_cell(cell) for cell in row] for row in table.rows),
    ]
    lines = "\n".join("| " + " | ".join(row) + " |" for row in rows)
    return "\n\n".join([f"### {_escaped(table.title)}", lines, *map(_escaped, table.notes)])


def _cell(cell: str | Text) -> str:
    text = as_text(cell)
    escaped = _escaped(text.text).strip()
    return f"**{escaped}**" if text.tone in ("strong", "bad") and escaped else escaped


def _escaped(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # GitHub links mentions, issue numbers and addresses even when escaped; an empty comment breaks
    # them up.
    return re.sub(r"(@|#(?=\d)|:(?=//)|www(?=\.))", r"\1<!-- -->", text)
