from typing import TYPE_CHECKING

import click

from embbench.cli import options
from embbench.report.records import Settings
from embbench.runner.options import MeasureOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@click.command("run", cls=options.SectionedCommand)
@options.workload_options(several=True)
@options.measuring_options(Settings(), picks_cases=True)
@options.format_option(options.REPORT_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions", measuring: MeasureOptions, output_format: str, output: str
) -> int:
    """Verify and time kernels, print tables and save a report.

    WORKLOAD is a preset's name or a file: a spec, a report, an FBGEMM config, a trace or a capture.
    Flags override its fields. Without one it is the preset `small`, or with --batch-sizes or
    --features a workload of plain defaults.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.runner.run import run

    outcome = run(workloads, measuring, output, PrintedProgress(output_format))
    return deliver_report(outcome, output_format)
