"""Blocks for a notebook's cell and for Python's prompt."""

import html
import io
from collections.abc import Iterable

from embbench.render.blocks import Block, Grid, Table, Text, as_text, grid_as_table, printable
from embbench.render.formats import terminal
from embbench.render.formats.ci_logs import inert


def to_text(blocks: Iterable[Block]) -> str:
    console = terminal.console_for(io.StringIO())
    console.is_jupyter = False  # or rich would display it there and then
    with console.capture() as captured:
        terminal.print_blocks(console, blocks)
    return inert("\n".join(line.rstrip() for line in captured.get().splitlines()))


def to_html(blocks: Iterable[Block]) -> str:
    # The classes keep dollar signs in names from being set as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_block, blocks))}</div>'


def _block(block: Block) -> str:
    if isinstance(block, Text):
        return _paragraph(block.text)
    return _table(grid_as_table(block) if isinstance(block, Grid) else block)


def _table(table: Table) -> str:
    import pandas  # slow to import

    cells = [[printable(as_text(cell).text) for cell in row] for row in table.rows]
    frame = pandas.DataFrame(cells, columns=[column.title for column in table.columns])
    title = f"<h4>{html.escape(printable(table.title))}</h4>"
    return title + frame.to_html(index=False, border=0) + "".join(map(_paragraph, table.notes))


def _paragraph(text: str) -> str:
    return f"<p>{html.escape(printable(text))}</p>"
