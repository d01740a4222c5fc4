from typing import TYPE_CHECKING

import click

from embbench.cli import options

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@click.command("params", cls=options.SectionedCommand)
@options.workload_options(several=False)
@options.plan_option(None)
@options.format_option()
def command(workloads: "WorkloadOptions", plan: str | None, output_format: str) -> None:
    """Statistics of a workload's batch sizes, bags and rows. No tables are allocated.

    With --plan it prints each owning rank's counted load and traffic instead, for as many ranks as
    the matrix has.
    """
    if plan:
        _print_sharding(workloads, plan, output_format)
    else:
        _print_params(workloads, output_format)


def _print_sharding(workloads: "WorkloadOptions", plan: str, output_format: str) -> None:
    from embbench.cli.output import Printable, emit
    from embbench.cli.progress import PrintedProgress
    from embbench.render.dist_view import sharding_rows, sharding_table
    from embbench.runner.describe import describe_plan

    found = describe_plan(workloads, plan, PrintedProgress())
    result = Printable(found, lambda: [sharding_table(found)], lambda: sharding_rows(found))
    emit(result, output_format)


def _print_params(workloads: "WorkloadOptions", output_format: str) -> None:
    from embbench.cli.output import Printable, emit, say
    from embbench.render.params_view import params_view
    from embbench.render.spreadsheet import params_rows
    from embbench.runner.describe import describe

    described = describe(workloads)
    for note in described.notes:
        say(note, "warning")
    named = list(described.params.items())
    result = Printable(
        named[0][1] if len(named) == 1 else {"workloads": described.params},
        lambda: [block for name, params in named for block in params_view(name, params)],
        lambda: [{"workload": name} | row for name, params in named for row in params_rows(params)],
    )
    emit(result, output_format)
