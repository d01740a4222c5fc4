from pathlib import Path

import click

from embbench.cli import options


@click.command("history")
@click.argument("folder", type=options.PATH)
@options.tolerance_option
@options.format_option(*options.PAGE_FORMATS)
def command(folder: Path, tolerances: tuple[str, ...], output_format: str) -> None:
    """Follow each case through the reports in FOLDER and below it, in commit order, and mark where it stepped."""
    from embbench.analysis.history import build_history
    from embbench.analysis.verdicts import Tolerances
    from embbench.cli.output import Printable, emit
    from embbench.render.history_view import history_rows, history_view
    from embbench.report.reading import read_reports

    history = build_history(read_reports(folder, recursive=True), Tolerances.parse(tolerances))
    emit(
        Printable(history, lambda: history_view(history), lambda: history_rows(history)),
        output_format,
    )
