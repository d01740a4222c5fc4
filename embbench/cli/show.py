from pathlib import Path

import click

from embbench.cli import options


@click.command("show")
@click.argument("report", type=options.PATH)
@options.case_option("Options")
@options.format_option(options.REPORT_FORMATS)
def command(report: Path, case: tuple[str, ...], output_format: str) -> None:
    """Print a stored report again, in any format."""
    from embbench.cli.output import emit_report
    from embbench.patterns import CaseFilter
    from embbench.runner.stored import show

    emit_report(show(report, CaseFilter(case)), output_format)
