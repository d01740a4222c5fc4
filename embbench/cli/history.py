from pathlib import Path

import click

from embbench.analysis.compare.options import JudgeOptions
from embbench.cli import options
from embbench.commands.options import HISTORY


@options.command("history", "reports/ --format html > history.html")
@click.argument("folder", type=options.PATH)
@options.declared("judging", HISTORY)
@options.format_option(options.PAGE_FORMATS)
def command(folder: Path, judging: JudgeOptions, output_format: str) -> None:
    """Follow each case through the reports in FOLDER and below it, and mark steps and drift."""
    from embbench.cli.output import Printable, emit
    from embbench.commands.stored import history
    from embbench.render.views.history import history_rows, history_view

    trends = history(folder, judging)
    emit(
        Printable(trends, lambda: history_view(trends), lambda: history_rows(trends)), output_format
    )
