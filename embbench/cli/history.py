from pathlib import Path
from typing import TYPE_CHECKING

import click

from embbench.cli import options

if TYPE_CHECKING:
    from embbench.analysis.compare.verdicts import JudgeOptions


@options.command("history", "reports/ --format html > history.html")
@click.argument("folder", type=options.PATH)
@options.judging_options(gates=False)
@options.format_option(options.PAGE_FORMATS)
def command(folder: Path, judging: "JudgeOptions", output_format: str) -> None:
    """Follow each case through the reports in FOLDER and below it, and mark steps and drift."""
    from embbench.cli.output import Printable, emit
    from embbench.commands.stored import history
    from embbench.render.views.history import history_rows, history_view

    found = history(folder, judging)
    emit(Printable(found, lambda: history_view(found), lambda: history_rows(found)), output_format)
