from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.errors import UserError
from embbench.formats import PARAMS_FORMAT
from embbench.render.view import View

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command(
    "params", "--batch-sizes '[[1,2],[3,4]]'", "prod.npz --format fbgemm > config.json"
)
@options.workload_options(several=False)
@options.printing_options((*options.FORMATS, "fbgemm"))
def command(workloads: "WorkloadOptions", printing: options.OutputOptions) -> None:
    """Statistics of a workload's batch sizes, bags and rows. No tables are allocated.

    With --plan and no --owner it prints each owning rank's counted load and traffic instead, for as
    many ranks as the matrix has. --format fbgemm writes a TBEDataConfig.
    """
    from embbench.commands.params import asks_for_sharding

    if printing.format == "fbgemm":
        _print_config(workloads)
    elif asks_for_sharding(workloads):
        _print_sharding(workloads, printing)
    else:
        _print_params(workloads, printing)


def _print_sharding(workloads: "WorkloadOptions", printing: options.OutputOptions) -> None:
    from embbench.cli.output import Printable, emit
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.params import describe_plan
    from embbench.render.views.dist import sharding_rows, sharding_table

    sharding = describe_plan(workloads, PrintedProgress())
    result = Printable(
        _stored(vars(sharding)),
        lambda: View([sharding_table(sharding)]),
        lambda: sharding_rows(sharding),
    )
    emit(result, printing.format)


def _print_config(workloads: "WorkloadOptions") -> None:
    from embbench.cli.output import Printable, emit, say
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.params import describe
    from embbench.sources.fbgemm_config.writer import to_config, what_is_lost

    described = describe(workloads, PrintedProgress())
    workload, *others = described.workloads
    if others:
        raise UserError(
            f"--format fbgemm writes one workload, and this is {len(described.workloads)}; "
            "give one module's file"
        )
    params = described.params[workload.name]
    lost = [note.text for note in what_is_lost(workload, params)]
    for note in (*described.notes, *lost):
        say(note, "warning")
    emit(Printable(to_config(workload, params), lambda: View([])), "json")


def _print_params(workloads: "WorkloadOptions", printing: options.OutputOptions) -> None:
    from embbench.cli.output import Printable, emit, say
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.params import describe
    from embbench.render.views.params import suite_view
    from embbench.render.views.rows import params_rows

    described = describe(workloads, PrintedProgress())
    for note in described.notes:
        say(note, "warning")
    named = list(described.params.items())
    result = Printable(
        _stored(vars(named[0][1]) if len(named) == 1 else {"workloads": described.params}),
        lambda: View(suite_view(described.params, details=printing.details)),
        lambda: [{"workload": name} | row for name, params in named for row in params_rows(params)],
    )
    emit(result, printing.format)


def _stored(keys: dict[str, object]) -> dict[str, object]:
    return {"format": PARAMS_FORMAT} | keys
