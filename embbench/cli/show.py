from pathlib import Path

import click

from embbench.cli import options


@click.command("show")
@click.argument("report", type=options.PATH)
@options.format_option(options.REPORT_FORMATS)
def command(report: Path, output_format: str) -> None:
    """Print a stored report again, in any format."""
    from embbench.cli.output import emit_report
    from embbench.report.reading import read_report

    emit_report(read_report(report), output_format)
