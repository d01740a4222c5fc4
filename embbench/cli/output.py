"""Results go to stdout in the chosen format; everything else goes to stderr."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from embbench.cli.options import OutputOptions
from embbench.errors import UserError
from embbench.render.blocks import Block, Text, Tone
from embbench.render.formats import terminal
from embbench.render.formats.ci_logs import inert
from embbench.render.formats.exports import EXPORTS, notes_left_out
from embbench.render.formats.markdown import to_markdown
from embbench.render.formats.spreadsheet import to_csv
from embbench.render.view import Row, View
from embbench.render.views.job import params_page
from embbench.render.views.report import report_view
from embbench.render.views.rows import params_rows, report_rows
from embbench.report.records import Report
from embbench.report.stored_params import StoredParams
from embbench.report.writing import to_json

if TYPE_CHECKING:
    from embbench.workload.steps import StepSizes


def emit(
    printing: OutputOptions,
    data: object,
    view: Callable[[], View],
    rows: Callable[[], Sequence[Row]] = list,
    plotted: object = None,
) -> None:
    """Prints one result: `data` as JSON, its `rows` as CSV, and its `view` in the other formats.

    Only the one that is asked for gets built. A page plots `data`, unless `plotted` is given.
    """
    if printing.format == "table":
        text = _for_the_terminal(view().answer_last(), printing.details)
    elif printing.format == "markdown":
        text = to_markdown(view().answer_first())
    elif printing.format == "html":
        from embbench.render.formats.html import to_html  # matplotlib is slow to import

        text = to_html(plotted or data, view())
    elif printing.format == "csv":
        text = to_csv(rows())
    else:
        text = to_json(data) + "\n"
    sys.stdout.write(inert(text, printing.format))
    sys.stdout.flush()


def _for_the_terminal(blocks: Sequence[Block], details: bool) -> str:
    console = terminal.console_for(sys.stdout)
    with console.capture() as captured:
        terminal.print_blocks(console, blocks, details=details)
    lines = terminal.for_encoding(captured.get(), console.encoding).removesuffix("\n").split("\n")
    return "".join(line.rstrip(" ") + "\n" for line in lines)


def emit_report(report: Report, printing: OutputOptions, path: str | None) -> None:
    view = partial(report_view, report, details=printing.details, path=path)
    if export := EXPORTS.get(printing.format):
        emit(OutputOptions("json"), export(report), view)
        for note in notes_left_out(report, printing.format):
            say(note, "warning")
    else:
        emit(printing, report, view, lambda: report_rows(report))


def emit_params(
    stored: StoredParams, printing: OutputOptions, jobs: Mapping[str, "StepSizes"]
) -> None:
    """`jobs` are the sizes of every step, which stored params do not hold."""
    if printing.format in EXPORTS:
        raise UserError(f"--format {printing.format} exports times, and params have none")
    view = params_page(stored, details=printing.details)
    notes: Sequence[Text] = ()
    if printing.format not in ("markdown", "html"):
        # In a terminal too, the findings come first.
        notes, view = view.notes, View([*view.conclusion, *view.results])
    emit(printing, stored.json_keys(), lambda: view, lambda: params_rows(stored), (stored, jobs))
    for note in notes:
        say(note.text, note.tone)


def say(message: str, tone: Tone = "plain") -> None:
    console = terminal.console_for(sys.stderr)
    with console.capture() as captured:
        terminal.print_text(console, Text(message, tone), keeps_words=True)
    sys.stderr.write(inert(captured.get()))
    sys.stderr.flush()
