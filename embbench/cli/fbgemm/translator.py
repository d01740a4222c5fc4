"""What the commands that take FBGEMM's command lines share."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from embbench.cli import options
from embbench.commands.options import MeasureOptions
from embbench.errors import UserError
from embbench.options import OptionGroup
from embbench.report.settings import Settings
from embbench.workload.values import check_features

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions

SECTION = "FBGEMM's flags"
SETTINGS = Settings(time_s=0, cache="warm")


def measuring_options(defaults: MeasureOptions) -> options.Decorator:
    return options.declared("measuring", OptionGroup(defaults, "Measuring", without=("case",)))


def front(
    name: str,
    only_at_default: Mapping[str, str],
    example: str,
    kind: type[click.Command] = options.SectionedCommand,
) -> options.Decorator:
    """Refuses FBGEMM's other flags by name, unless they ask for what embbench does anyway."""

    def refuse_unknown(_: click.Context, __: click.Parameter, unknown: tuple[str, ...]) -> None:
        if unknown:
            flag = unknown[0].partition("=")[0]
            raise UserError(
                f"{flag} is not honoured by `embbench {name}`; see `embbench {name} --help`"
            )

    def refuse_unless_default(_: click.Context, parameter: click.Parameter, value: str) -> None:
        default = only_at_default[parameter.opts[0]]
        if value.lower().removesuffix(".0") != default:
            raise UserError(
                f"{parameter.opts[0]} {value} is not honoured by `embbench {name}`; "
                "see `embbench run --help`"
            )

    def decorate(command: options.Command) -> options.Command:
        hidden: dict[str, Any] = {"expose_value": False, "callback": refuse_unless_default}
        for flag, default in only_at_default.items():
            command = click.option(flag, default=default, hidden=True, **hidden)(command)
        take_unknown = click.argument(
            "unknown",
            nargs=-1,
            metavar="",
            type=click.UNPROCESSED,
            expose_value=False,
            callback=refuse_unknown,
        )
        make = options.command(
            name, example, cls=kind, context_settings={"ignore_unknown_options": True}
        )
        return make(take_unknown(command))

    return decorate


def flag(*names: str, **keywords: Any) -> options.Decorator:
    return options.option(SECTION, *names, **({"show_default": True} | keywords))


def iteration_flags(iterations: tuple[str, ...], warmups: tuple[str, ...]) -> options.Decorator:
    """As `iterations` and `warmups`."""
    text = "Samples of each case, shared among the processes."
    add_iterations = flag(
        *iterations, "iterations", type=click.IntRange(min=1), default=100, help=text
    )
    text = "Unrecorded calls in each process."
    add_warmups = flag(*warmups, "warmups", type=click.IntRange(min=0), default=0, help=text)
    return lambda command: add_iterations(add_warmups(command))


def table_flags(weights_dtype: str, output_dtype: str) -> dict[str, options.Decorator]:
    """Those that `device` and `nbit-cpu` have in common, by workload field."""
    return {
        "features": flag(
            "--num-tables", "features", default=32, help="Tables, each with one feature."
        ),
        "rows": flag("--num-embeddings", "rows", default=100_000, help="Rows of a table."),
        "dim": flag("--embedding-dim", "dim", default=128, help="Columns of a table."),
        "mixed": flag("--mixed", is_flag=True, help="Draw each dim, as FBGEMM does, around that."),
        "batch_size": flag("--batch-size", default=512, help="Bags of each feature."),
        "bag_size": flag("--bag-size", default=20, help="Indices in a bag."),
        "zipf": flag("--alpha", "zipf", default=1.0, help="Zipf exponent; 1 or less is uniform."),
        "weighted": flag("--weighted", is_flag=True, help="Give every index a weight."),
        "pooling": flag(
            "--pooling", default="sum", metavar="sum|mean|none", help="How a bag is combined."
        ),
        "weights_dtype": flag(
            "--weights-precision", "weights_dtype", default=weights_dtype, help="Type of the rows."
        ),
        "output_dtype": flag("--output-dtype", default=output_dtype, help="Type of the output."),
        "stochastic_rounding": flag(
            "--stoc",
            "stochastic_rounding",
            is_flag=True,
            help="Round updated fp16 rows stochastically.",
        ),
    }


def table_fields(*, mixed: bool, dim_multiple: int, **fields: Any) -> dict[str, Any]:
    """Of one fixed batch."""
    if mixed:
        fields["dim"] = _mixed_dims(fields["features"], fields["dim"], dim_multiple)
    return fields | {"zipf": fields["zipf"] if fields["zipf"] > 1 else 0, "layout": "padded"}


def _mixed_dims(tables: int, dim: int, multiple: int) -> list[int]:
    """The very ones of FBGEMM's script, which seeds NumPy's frozen generator with 42."""
    import numpy as np  # which --help does not need

    check_features(tables)
    if dim < 2 or tables < 1:
        raise UserError(f"--mixed cannot draw {tables} dims around {dim}")
    generator = np.random.RandomState(42)
    drawn = [generator.randint(int(0.5 * dim), int(1.5 * dim)) for _ in range(tables)]
    return [math.ceil(one / multiple) * multiple for one in drawn]


def run_front(
    workloads: "WorkloadOptions",
    measuring: MeasureOptions,
    iterations: tuple[int, int],
    printing: options.OutputOptions,
    output: str,
) -> int:
    """`iterations` are the timed ones in all, and the warm-up calls of each process."""
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.run import run

    timed, warmups = iterations
    samples = math.ceil(timed / measuring.settings.processes)
    settings = replace(measuring.settings, min_samples=samples, warmup_calls=warmups)
    measuring = replace(measuring, settings=settings)
    outcome = run(workloads, measuring, output, PrintedProgress(printing.format))
    return deliver_report(outcome, printing)
