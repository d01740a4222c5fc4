"""Blocks as rich tables, for a terminal or a CI log."""

import os
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import TextIO

import rich.box
import rich.table
import rich.text
from rich.cells import cell_len
from rich.console import Console

from embbench.render.blocks import Block, Label, Table, Text, printable
from embbench.render.formats.plain_text import inert

_STYLES = {
    "plain": "",
    "strong": "bold",
    "faint": "dim",
    "good": "green",
    "warning": "yellow",
    "bad": "bold red",
    "command": "",
    # By number, since a terminal's theme may make its "black" a grey.
    "cold": "color(231) on color(17)",
    "cool": "color(231) on color(25)",
    "warm": "color(16) on color(75)",
    "hot": "color(16) on color(159)",
}
LOG_WIDTH = 120
_GAP = 2
_WRAPPED_WIDTH = 20
_INDENT = "  "
_GLUE = "\ue000"  # stands for a space at which no line may break
_ASCII_RULE = rich.box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_ASCII_BARS = str.maketrans("▁▂▃▄▅▆▇█", "_.-:=+*#")


def console_for(stream: TextIO) -> Console:
    """COLUMNS sets a log's width. It has no escape codes unless FORCE_COLOR asks for them.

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
        width=None if has_width else LOG_WIDTH,
        height=None if has_width else LOG_WIDTH,
        markup=False,
        emoji=False,
        force_jupyter=False,  # or rich would display it there and then
        highlight=False,
    )


def to_text(blocks: Iterable[Block], stream: TextIO, *, keeps_words: bool = False) -> str:
    """As it suits the stream. A blank line parts tables, and the text after one and its footnotes.

    `keeps_words` leaves a word that is longer than the line whole, so that a path can be copied.
    A terminal wraps such a word by itself.
    """
    console, is_in_paragraph = console_for(stream), False
    with console.capture() as captured:
        for number, block in enumerate(blocks):
            goes_on = isinstance(block, Text) and (block.is_footnote or is_in_paragraph)
            if number and not goes_on:
                console.print()
            if isinstance(block, Text):
                _print_text(console, block, keeps_words)
            else:
                _print_table(console, block)
            is_in_paragraph = isinstance(block, Text) and not block.is_footnote
    text = re.sub("(?m) +$", "", captured.get())
    return inert(text.translate(_ASCII_BARS) if console.options.ascii_only else text)


def _print_text(console: Console, text: Text, keeps_words: bool = False) -> None:
    """A command stays on one line, to be pasted. Other lines end with a sentence where they can, so
    that a search of a log finds it whole.
    """
    has_long_word = any(cell_len(word) > console.width for word in text.text.split())
    is_left_whole = has_long_word and (keeps_words or console.is_terminal)
    lines, room = [text.text], console.width - len(_INDENT)
    if text.tone == "command":
        lines = [_INDENT + text.text]
    elif _rich(text).cell_len > console.width and not is_left_whole:
        sentences = re.split(r"(?<=\.) ", _rich(text).plain)
        glued = (one.replace(" ", _GLUE) if cell_len(one) <= room else one for one in sentences)
        wrapped = rich.text.Text(" ".join(glued)).wrap(console, room, overflow="fold")
        lines = []
        for piece in wrapped:
            goes_on = bool(lines) and (text.is_footnote or not lines[-1].endswith("."))
            lines.append(_INDENT * goes_on + piece.plain.rstrip().replace(_GLUE, " "))
    for line in lines:
        console.print(_rich(Text(line, text.tone)), soft_wrap=True)


def _rich(text: Text) -> rich.text.Text:
    return rich.text.Text(inert(printable(text.text)), style=_STYLES[text.tone])


def _print_table(console: Console, table: Table) -> None:
    titles = [_rich(Text(column)) for column in table.columns]
    rows = [list(map(_rich, row)) for row in table.rows]
    widths = [max(cell.cell_len for cell in cells) for cells in zip(titles, *rows, strict=True)]
    are_labels = [isinstance(column, Label) for column in table.columns]
    # Long names wrap, before the numbers beside them are moved away.
    needed = [
        min(width, _WRAPPED_WIDTH) if is_label else width
        for width, is_label in zip(widths, are_labels, strict=True)
    ]
    names = len(list(takewhile(bool, are_labels))) or 1
    _print_text(console, Text(table.title, "strong"))
    for place, panel in enumerate(_panels(needed, names, console.width)):
        if place:
            console.print()
        drawn = rich.table.Table(
            box=_ASCII_RULE if console.options.ascii_only else rich.box.SIMPLE_HEAD,
            show_edge=False,
            pad_edge=False,
            padding=(0, 0, 0, _GAP - 1),
        )
        for number in panel:
            drawn.add_column(
                titles[number],
                justify="left" if are_labels[number] else "right",
                overflow="fold",
                no_wrap=widths[number] == needed[number] and len(panel) > 2,
            )
        for row in rows:
            drawn.add_row(*(row[number] for number in panel))
        console.print(drawn)
    for note in table.notes:
        _print_text(console, Text(note, "faint", is_footnote=True))


def _panels(widths: list[int], names: int, room: int) -> list[list[int]]:
    """Columns that do not fit go on below, so that no number is broken or lost.

    The first `names` columns say which row is which. They are repeated where there is room.
    """
    if sum(widths[:names]) + _GAP * names + max(widths[names:], default=0) > room:
        names = 1
    panels = [list(range(names))]
    for number in range(names, len(widths)):
        is_full = sum(widths[each] + _GAP for each in panels[-1]) + widths[number] > room
        if is_full and panels[-1][names:]:
            panels.append(list(range(names)))
        panels[-1].append(number)
    return panels
