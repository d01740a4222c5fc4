"""Blocks as rich tables, for a terminal or a CI log."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TextIO

import rich.box
import rich.table
import rich.text
from rich.cells import cell_len
from rich.console import Console

from embbench.render.blocks import Block, Grid, Table, Text, as_text, grid_as_table, printable
from embbench.render.formats.ci_logs import inert

_STYLES = {
    "plain": "",
    "strong": "bold",
    "faint": "dim",
    "good": "green",
    "warning": "yellow",
    "bad": "bold red",
    "command": "",
}
_HEAT = [
    "bright_white on color(17)",
    "bright_white on color(19)",
    "bright_white on color(26)",
    "black on color(39)",
]
_SHADES = "░▒▓█"
_UNLIMITED = 100_000
_GAP = 2
_WRAPPED_WIDTH = 20


def console_for(stream: TextIO) -> Console:
    """A log has no width unless COLUMNS gives it one, and no escape codes unless FORCE_COLOR asks
    for them.

    rich's own detection takes FORCE_COLOR=0 for yes, and keeps bold text under NO_COLOR.
    """
    is_terminal = stream.isatty()
    is_forced = os.environ.get("FORCE_COLOR", "") not in ("", "0", "false")
    shows_colour = is_terminal and os.environ.get("TERM") != "dumb"
    has_colour = (is_forced or shows_colour) and not os.environ.get("NO_COLOR")
    has_width = is_terminal or os.environ.get("COLUMNS", "").isdigit()
    return Console(
        file=stream,
        force_terminal=is_terminal or has_colour,
        color_system="256" if has_colour else None,
        width=None if has_width else _UNLIMITED,
        height=None if has_width else _UNLIMITED,
        markup=False,
        emoji=False,
        highlight=False,
    )


def print_blocks(console: Console, blocks: Iterable[Block]) -> None:
    previous: Block | None = None
    for block in blocks:
        continues_text = isinstance(block, Text) and isinstance(previous, Text)
        if previous is not None and not continues_text:
            console.print()
        if isinstance(block, Text):
            print_text(console, block)
        else:
            _print_table(console, block)
        previous = block


def print_text(console: Console, text: Text) -> None:
    # A word longer than the line, such as a path, is left for the terminal to wrap, so that it can
    # be copied.
    has_long_word = any(cell_len(word) > console.width for word in text.text.split())
    console.print(_rich(text), soft_wrap=has_long_word or text.tone in ("strong", "command"))


def for_encoding(text: str, encoding: str) -> str:
    """Sparklines in ASCII, where the stream has no block characters."""
    if encoding.startswith("utf"):
        return text
    return text.translate(str.maketrans("▁▂▃▄▅▆▇█", "_.-:=+*#"))


def _rich(cell: str | Text) -> rich.text.Text:
    text = as_text(cell)
    return rich.text.Text(inert(printable(text.text)), style=_STYLES[text.tone])


def _print_table(console: Console, block: Table | Grid) -> None:
    table = _narrowed(block, console.width) if isinstance(block, Table) else grid_as_table(block)
    cells = [[_rich(cell) for cell in row] for row in table.rows]
    if isinstance(block, Grid):
        _shade(console, block, cells)
    print_text(console, Text(table.title, "strong"))
    widths = [
        max(cell_len(c.title), *(row[n].cell_len for row in cells), 0)
        for n, c in enumerate(table.columns)
    ]
    # Long names wrap, before the numbers beside them are moved away.
    needed = [
        width if column.numeric else min(width, _WRAPPED_WIDTH)
        for width, column in zip(widths, table.columns, strict=True)
    ]
    for columns in _panels(needed, console.width):
        drawn = rich.table.Table(
            box=_rule(console), show_edge=False, pad_edge=False, padding=(0, 0, 0, _GAP - 1)
        )
        for number in columns:
            column = table.columns[number]
            drawn.add_column(
                _rich(column.title),
                justify="right" if column.numeric else "left",
                overflow="fold",
                no_wrap=column.numeric and len(columns) > 2,
            )
        for row in cells:
            drawn.add_row(*(row[number] for number in columns))
        console.print(drawn)
    for note in table.notes:
        print_text(console, Text(note, "faint"))


def _rule(console: Console) -> rich.box.Box:
    if console.options.ascii_only:
        return rich.box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    return rich.box.SIMPLE_HEAD


def _narrowed(table: Table, width: int) -> Table:
    """The table without the expendable columns that do not fit."""
    widths = [
        max([cell_len(column.title), *(cell_len(as_text(row[number]).text) for row in table.rows)])
        for number, column in enumerate(table.columns)
    ]
    kept = list(range(len(widths)))
    for number in sorted(kept, key=lambda number: -table.columns[number].expendable):
        if table.columns[number].expendable and sum(widths[n] + _GAP for n in kept) - _GAP > width:
            kept.remove(number)
    if len(kept) == len(widths):
        return table
    dropped = [column.title for number, column in enumerate(table.columns) if number not in kept]
    hidden = ", ".join(dict.fromkeys(filter(None, dropped)))
    return replace(
        table,
        columns=[table.columns[number] for number in kept],
        rows=[[row[number] for number in kept] for row in table.rows],
        notes=[*table.notes, f"A wider terminal also shows: {hidden}."],
    )


def _panels(widths: list[int], width: int) -> list[list[int]]:
    """Columns that still do not fit go on below, beside the first column again, so that no number
    is broken.
    """
    panels = [[0]]
    for number in range(1, len(widths)):
        used = sum(widths[column] + _GAP for column in panels[-1])
        if len(panels[-1]) > 1 and used + widths[number] > width:
            panels.append([0])
        panels[-1].append(number)
    return panels


def _shade(console: Console, grid: Grid, cells: list[list[rich.text.Text]]) -> None:
    uses_shades = (
        console.is_terminal and not console.color_system and not console.options.ascii_only
    )
    largest = max(map(max, grid.values)) or 1
    width = max(cell.cell_len for row in cells for cell in row[1:])
    for values, row in zip(grid.values, cells, strict=True):
        for value, cell in zip(values, row[1:], strict=True):
            level = min(int(value / largest * len(_SHADES)), len(_SHADES) - 1)
            if console.color_system and value:
                cell.align("right", width)
                cell.stylize(_HEAT[level])
            elif uses_shades:
                cell.append(" " + (_SHADES[level] if value else "·"))
