"""Results go to stdout in the chosen format; everything else goes to stderr."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

from embbench.errors import UserError
from embbench.render import terminal
from embbench.render.blocks import Block, Text, Tone
from embbench.render.exports import EXPORTS
from embbench.render.markdown import to_markdown
from embbench.render.report_view import report_view
from embbench.render.spreadsheet import Row, report_rows, to_csv
from embbench.report.records import Report
from embbench.report.writing import to_json


@dataclass(frozen=True)
class Printable:
    """One result in all its shapes. Only the one that is asked for gets built."""

    data: object
    blocks: Callable[[], Sequence[Block]]
    rows: Callable[[], Sequence[Row]]


def emit(result: Printable, output_format: str) -> None:
    with _ignoring_closed_pipe(sys.stdout):
        if output_format == "table":
            console = terminal.console_for(sys.stdout)
            with console.capture() as captured:
                terminal.print_blocks(console, result.blocks())
            lines = (
                terminal.for_encoding(captured.get(), console.encoding)
                .removesuffix("\n")
                .split("\n")
            )
            text = "".join(line.rstrip(" ") + "\n" for line in lines)
        elif output_format == "json":
            text = to_json(result.data) + "\n"
        elif output_format == "html":
            from embbench.render.html import to_html  # matplotlib is slow to import

            text = to_html(result.data, result.blocks())
        else:
            text = (
                to_markdown(result.blocks())
                if output_format == "markdown"
                else to_csv(result.rows())
            )
        sys.stdout.write(text)


def emit_report(report: Report, output_format: str) -> None:
    export = EXPORTS.get(output_format)
    result = Printable(
        export(report) if export else report,
        lambda: report_view(report),
        lambda: report_rows(report),
    )
    emit(result, "json" if export else output_format)


def say(message: str, tone: Tone = "plain") -> None:
    with _ignoring_closed_pipe(sys.stderr):
        console = terminal.console_for(sys.stderr)
        with console.capture() as captured:
            terminal.print_text(console, Text(message, tone))
        sys.stderr.write(captured.get())


@contextmanager
def _ignoring_closed_pipe(stream: TextIO) -> Iterator[None]:
    """A reader such as `head` may leave early.

    That is no error, and must not change the exit code.
    """
    try:
        yield
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise UserError(f"cannot write to stdout: {error.strerror}") from None
