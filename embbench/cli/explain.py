from pathlib import Path
from typing import TYPE_CHECKING

import click

from embbench.cli import options
from embbench.report.records import Settings
from embbench.runner.options import MeasureOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@click.command("explain", cls=options.SectionedCommand)
@options.workload_options(several=False)
@options.measuring_options(Settings())
@options.format_option(options.PAGE_FORMATS)
@options.output_option
@options.option(
    "Output",
    "--trace",
    "profiler_trace",
    type=options.PATH,
    help="Save the profiler's trace, for Perfetto.",
)
def command(
    workloads: "WorkloadOptions",
    measuring: MeasureOptions,
    output_format: str,
    output: str,
    profiler_trace: Path | None,
) -> int:
    """Run a workload as VBE and padded, profile it, measure the bandwidth, and say what follows."""
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.runner.explain import explain

    outcome = explain(workloads, measuring, output, profiler_trace, PrintedProgress(output_format))
    return deliver_report(outcome, output_format)
