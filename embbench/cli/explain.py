from pathlib import Path
from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.commands.options import MeasureOptions
from embbench.report.records import Settings

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command("explain", "small --backend torch", "captures/ --owner 0")
@options.workload_options(several=False)
@options.measuring_options(Settings())
@options.printing_options(options.PAGE_FORMATS)
@options.output_option
@options.option(
    "Output",
    "--trace",
    "profiler_trace",
    type=options.PATH,
    metavar="FILE",
    help="Save the profiler's trace, for Perfetto.",
)
def command(
    workloads: "WorkloadOptions",
    measuring: MeasureOptions,
    printing: options.OutputOptions,
    output: str,
    profiler_trace: Path | None,
) -> int:
    """Rank a workload's tables by time, say whether VBE pays, and profile where the time goes.

    WORKLOAD may be a whole model: a capture's folder, a Kineto trace, or planner statistics with
    --owner. Its heaviest kernel call is the one that is profiled.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.explain.command import explain

    outcome = explain(
        workloads, measuring, output, profiler_trace, PrintedProgress(printing.format)
    )
    return deliver_report(outcome, printing)
