from functools import partial
from typing import TYPE_CHECKING

import click

from embbench.cli import options
from embbench.cli.help import SectionedCommand
from embbench.commands.options import DIST, DistOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


class _RemembersArguments(SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = ("dist", *args)
        return super().parse_args(ctx, args)


@options.command(
    "dist",
    "captures/",
    "small --nproc 4 --plan column-wise",
    cls=_RemembersArguments,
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

    arguments = click.get_current_context().meta["arguments"]
    deliver = partial(deliver_report, printing=printing)
    return dist(workloads, ranks, arguments, output, PrintedProgress(), deliver)
