from functools import partial
from typing import TYPE_CHECKING

import click

from embbench.cli import options
from embbench.report.records import Settings
from embbench.runner.options import MeasureOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


class _RemembersArguments(options.SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = ("dist", *args)
        return super().parse_args(ctx, args)


@click.command("dist", cls=_RemembersArguments)
@options.option(
    "Ranks",
    "--nproc",
    type=click.IntRange(min=1),
    help="Local ranks to launch; not needed under torchrun.",
)
@options.plan_option("balanced")
@options.workload_options(several=False)
@options.measuring_options(Settings())
@options.format_option(options.REPORT_FORMATS)
@options.output_option
def command(
    nproc: int | None,
    plan: str,
    workloads: "WorkloadOptions",
    measuring: MeasureOptions,
    output_format: str,
    output: str,
) -> int:
    """Place the tables on real ranks, exchange their outputs, and find the straggler.

    The matrix needs a column for each rank. Across machines, start it as
    `torchrun ... -m embbench dist ...`.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.runner.dist import RankOptions, dist

    ranks = RankOptions(nproc, plan, click.get_current_context().meta["arguments"])
    deliver = partial(deliver_report, output_format=output_format)
    return dist(workloads, measuring, ranks, output, PrintedProgress(), deliver)
