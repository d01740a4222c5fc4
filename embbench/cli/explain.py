from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.commands.options import EXPLAIN, ExplainOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command(
    "explain",
    "small --backend torch",
    "captures/ --owner 0",
    common="--batch-sizes --owner --step --backend --phase --details --format -o",
)
@options.workload_options()
@options.declared("explaining", EXPLAIN)
@options.printing_options(options.PAGE_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    explaining: ExplainOptions,
    printing: options.OutputOptions,
    output: str,
) -> int:
    """Rank a workload's tables by time, say whether VBE pays, and profile where the time goes.

    WORKLOAD may be a whole model: a capture's folder, a Kineto trace, or planner statistics with
    --owner. Its heaviest kernel call is the one that is profiled.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.explain.command import explain

    outcome = explain(workloads, explaining, output, PrintedProgress(printing.format))
    return deliver_report(outcome, printing)
