from pathlib import Path

import click

from embbench.cli import options


@options.command("show", "report.json --case '*/step' --format markdown")
@click.argument("report", type=options.PATH)
@options.case_option("Options")
@options.printing_options(options.REPORT_FORMATS)
def command(report: Path, case: tuple[str, ...], printing: options.OutputOptions) -> None:
    """Print a stored report again, in any format."""
    from embbench.cli.output import emit_report
    from embbench.commands.stored import show
    from embbench.patterns import CaseFilter

    emit_report(show(report, CaseFilter(case)), printing, str(report))
