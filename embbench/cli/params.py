from typing import TYPE_CHECKING, Any

import click

from embbench.cli import options

if TYPE_CHECKING:
    from embbench.workload.spec import Workload
    from embbench.workload.summary import Params


@click.command("params", cls=options.SectionedCommand)
@click.argument("source", metavar="[WORKLOAD]", required=False)
@options.workload_options
@options.plan_option(None)
@options.format_option()
def command(source: str | None, plan: str | None, **flags: Any) -> None:
    """Statistics of a workload's batch sizes, bags and rows. No tables are allocated.

    With --plan it prints each owning rank's counted load and traffic instead, for as many ranks as the matrix has.
    """
    if plan:
        _print_sharding(source, plan, flags)
    else:
        _print_params(source, flags)


def _print_sharding(source: str | None, plan: str, flags: options.Flags) -> None:
    from embbench.cli.output import Printable, emit, say_notes
    from embbench.render.dist_view import sharding_rows, sharding_table
    from embbench.runner.memory import check_params_fit
    from embbench.sources.load import load_one_workload
    from embbench.sources.plans import plan_sharding

    workload = load_one_workload(source, flags)
    check_params_fit(workload)
    sharding = plan_sharding(workload, plan)
    say_notes([workload])
    emit(
        Printable(sharding, lambda: [sharding_table(sharding)], lambda: sharding_rows(sharding)),
        flags["output_format"],
    )


def _print_params(source: str | None, flags: options.Flags) -> None:
    from embbench.cli.output import Printable, emit, say_notes
    from embbench.render.params_view import params_view
    from embbench.render.spreadsheet import params_rows
    from embbench.sources.load import load_workloads

    workloads = load_workloads([source] if source else [], flags)
    found = {workload.name: _params_of(workload) for workload in workloads}
    say_notes(workloads)
    result = Printable(
        found[workloads[0].name] if len(found) == 1 else {"workloads": found},
        lambda: [block for name, params in found.items() for block in params_view(name, params)],
        lambda: [
            {"workload": name} | row
            for name, params in found.items()
            for row in params_rows(params)
        ],
    )
    emit(result, flags["output_format"])


def _params_of(workload: "Workload") -> "Params":
    from embbench.runner.memory import check_params_fit
    from embbench.sources.replay import first_batch

    check_params_fit(workload)

    from embbench.params.reporter import (
        report_params,  # imports torch, so bad input is refused first
    )

    return report_params(workload, *first_batch(workload))
