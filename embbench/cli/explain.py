from dataclasses import replace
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
# Its --details is the one that every command has.
@options.declared("explaining", replace(EXPLAIN, without=(*EXPLAIN.without, "details")))
@options.printing_options(options.PAGE_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    explaining: ExplainOptions,
    printing: options.OutputOptions,
    output: str,
) -> int:
    """Find what each table costs, which rank is slowest, and whether VBE pays.

    WORKLOAD may be a whole model: a capture's folder, a Kineto trace, or planner statistics.
    embbench.planner() hands the saved costs to TorchRec's planner. --details takes several times as
    long, and adds a profile, the bandwidth, the cost of padding and VBE's break-even.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.explain.command import explain

    explaining = replace(explaining, details=printing.details)
    outcome = explain(workloads, explaining, output, PrintedProgress(printing.format))
    return deliver_report(outcome, printing)
