from functools import partial
from pathlib import Path

import click

from embbench.analysis.compare.options import JudgeOptions
from embbench.cli import options
from embbench.commands.options import HISTORY


@options.command("history", "reports/ --format html > history.html")
@click.argument("folder", type=options.PATH)
@options.declared("judging", HISTORY)
@options.printing_options(options.PAGE_FORMATS)
def command(folder: Path, judging: JudgeOptions, printing: options.OutputOptions) -> None:
    """Follow each case through the reports in FOLDER and below it, and say where it changed."""
    from embbench.cli.output import emit
    from embbench.commands.stored import history
    from embbench.render.views.history import history_rows, history_view

    trends = history(folder, judging)
    view = partial(history_view, trends, details=printing.details)
    emit(printing, trends, view, lambda: history_rows(trends))
