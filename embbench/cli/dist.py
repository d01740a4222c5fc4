import os
from typing import Any

import click

from embbench.cli import options
from embbench.errors import UserError
from embbench.report.records import Settings


class _RemembersArguments(options.SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)


@click.command("dist", cls=_RemembersArguments)
@click.argument("source", metavar="[WORKLOAD]", required=False)
@options.option(
    "Ranks",
    "--nproc",
    type=click.IntRange(min=1),
    help="Local ranks to launch; not needed under torchrun.",
)
@options.plan_option("balanced")
@options.workload_options
@options.measuring_options(Settings())
@options.format_option(*options.REPORT_FORMATS)
@options.output_option
def command(source: str | None, nproc: int | None, **flags: Any) -> int:
    """Place the tables on real ranks, exchange their outputs, and find the straggler.

    The matrix needs a column for each rank. Across machines, start it as `torchrun ... -m embbench dist ...`.
    """
    from embbench.cli.measuring import make_request, report_file
    from embbench.runner.memory import check_params_fit
    from embbench.sources.load import load_one_workload
    from embbench.sources.plans import plan_sharding

    is_rank = all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
    )
    world_size = int(os.environ["WORLD_SIZE"]) if is_rank else nproc
    if world_size is None:
        raise UserError("give --nproc N to launch local ranks, or start this command with torchrun")
    if ":" in flags["device"]:
        raise UserError(
            f"--device {flags['device']}: each rank takes a GPU of its own; use --device cuda"
        )
    workload = load_one_workload(source, flags)
    if workload.ranks != world_size:
        raise UserError(
            f"the matrix has {workload.ranks} ranks, but the world size is {world_size}; "
            f"--ranks {world_size} makes a matrix that fits"
        )
    check_params_fit(workload)
    request, sharding = make_request([workload], flags), plan_sharding(workload, flags["plan"])
    if is_rank:
        from embbench.cli.rank import be_a_rank

        return be_a_rank(request, sharding, flags)
    from embbench.cli.torchrun import launch

    report_file(flags["output"], workload.name).close()  # refused here once, not by every rank
    return launch(world_size, click.get_current_context().meta["arguments"])
