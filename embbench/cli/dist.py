from functools import partial
from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.commands.options import DIST, DistOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command(
    "dist",
    "captures/",
    "small --nproc 4 --plan column-wise",
    common="--nproc --plan --batch-sizes --backend --phase --device --format -o",
)
@options.workload_options(sweeps=False)
@options.declared("ranks", DIST)
@options.printing_options(options.REPORT_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    ranks: DistOptions,
    printing: options.OutputOptions,
    output: str,
) -> int:
    """Place the tables on real ranks, exchange their outputs, and find the straggler.

    The matrix needs a column for each rank. Without --plan, the tables are balanced, or stay where
    a captured job or planner statistics had them. Across machines, start it as
    `torchrun ... -m embbench dist ...`.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.dist import dist

    deliver = partial(deliver_report, printing=printing)
    return dist(workloads, ranks, output, PrintedProgress(), deliver)
