from pathlib import Path

import click

from embbench.analysis.compare.options import JudgeOptions
from embbench.cli import options
from embbench.commands.options import SHOW
from embbench.report.records import Report


@options.command("show", "report.json --case '*/step' --format markdown")
@click.argument("report", type=options.PATH)
@options.declared("judging", SHOW)
@options.printing_options(options.REPORT_FORMATS)
def command(report: Path, judging: JudgeOptions, printing: options.OutputOptions) -> None:
    """Print a stored report or stored params again, in any format."""
    from embbench.cli.output import emit_params, emit_report
    from embbench.commands.stored import show

    stored = show(report, judging.cases)
    if isinstance(stored, Report):
        emit_report(stored, printing, str(report))
    else:
        emit_params(stored, printing, {})
