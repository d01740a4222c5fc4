from typing import Any

import click

from embbench.cli import options


@click.command("params", cls=options.SectionedCommand)
@click.argument("source", metavar="[WORKLOAD]", required=False)
@options.workload_options
@options.format_option()
def command(source: str | None, **flags: Any) -> None:
    """Statistics of a workload's batch sizes, bags and rows. No tables are allocated."""
    from embbench.cli.output import Printable, emit
    from embbench.cli.workloads import load_workloads
    from embbench.render.params_view import params_view
    from embbench.render.spreadsheet import params_rows
    from embbench.runner.memory import check_params_fit
    from embbench.workload.batches import draw_features, draw_matrices

    (workload,) = load_workloads([source] if source else [], flags)
    check_params_fit(workload)

    from embbench.params.reporter import report_params  # imports torch, so bad input is refused first

    matrices = draw_matrices(workload)
    params = report_params(workload, matrices, draw_features(workload, 0, matrices[0]))
    result = Printable(params, lambda: params_view(workload.name, params), lambda: params_rows(params))
    emit(result, flags["output_format"])
