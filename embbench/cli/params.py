from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.errors import UserError
from embbench.formats import PARAMS_FORMAT
from embbench.render.view import View

if TYPE_CHECKING:
    from embbench.commands.params import Described
    from embbench.sources.load import WorkloadOptions


@options.command(
    "params",
    "--batch-sizes '[[1,2],[3,4]]'",
    "train.log -o this-week.json",
    "rank0.log rank1.log --format html > sizes.html",
    common="--batch-sizes --step --match --restarted --plan --details --format -o",
)
@options.workload_options()
@options.printing_options((*options.PAGE_FORMATS, "fbgemm"))
@options.option(
    "Output", "-o", "--output", metavar="FILE", help="Save the statistics, for `compare`."
)
def command(
    workloads: "WorkloadOptions", printing: options.OutputOptions, output: str | None
) -> None:
    """Statistics of batch sizes over every step, feature and rank. No tables are allocated.

    WORKLOAD is anything that `run` takes. With --plan, it shows how much work and traffic each
    rank would get. --format fbgemm writes the workload as a TBEDataConfig.
    """
    from embbench.cli.output import emit_params
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.params import asks_for_sharding, describe

    if printing.format != "fbgemm" and asks_for_sharding(workloads):
        _print_sharding(workloads, printing, output)
        return
    described = describe(workloads, output, PrintedProgress(), assumes=printing.format == "fbgemm")
    if printing.format == "fbgemm":
        _print_config(described)
    else:
        emit_params(described.stored, printing, described.jobs())


def _print_sharding(
    workloads: "WorkloadOptions", printing: options.OutputOptions, output: str | None
) -> None:
    from embbench.cli.output import emit, say
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.params import describe_plan
    from embbench.render.views.dist import plan_view, sharding_rows

    sharding = describe_plan(workloads, output, PrintedProgress())
    keys = {"format": PARAMS_FORMAT} | vars(sharding)
    emit(printing, keys, lambda: plan_view(sharding), lambda: sharding_rows(sharding))
    if printing.format in ("json", "csv"):  # which a program reads, and not the user
        for note in sharding.caveats:
            say(note.text, "warning")


def _print_config(described: "Described") -> None:
    from embbench.cli.output import emit, say
    from embbench.commands.params import typical_step_notes
    from embbench.sources.fbgemm_config.writer import to_config, what_is_lost

    workload, *others = described.workloads
    if others:
        raise UserError(
            f"--format fbgemm writes one workload, and this is {len(described.workloads)}; "
            "give one module's file"
        )
    (params,) = described.stored.workloads.values()
    lost = [*typical_step_notes(workload), *what_is_lost(workload, params)]
    for note in (*described.stored.caveats, *lost):
        say(note.text, "warning")
    emit(options.OutputOptions("json"), to_config(workload, params), lambda: View([]))
