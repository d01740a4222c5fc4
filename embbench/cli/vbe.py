import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from embbench.cli import options
from embbench.errors import UserError, blaming
from embbench.report.records import Settings
from embbench.runner.options import MeasureOptions
from embbench.workload import values
from embbench.workload.spec import FIELDS

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions

_SECTION = "FBGEMM's flags"
_REQUIRED_LISTS = {
    "--batch-size-list": "batch_sizes",
    "--embedding-dim-list": "dim",
    "--bag-size-list": "bag_size",
    "--num-embeddings-list": "rows",
}
_LISTS = _REQUIRED_LISTS | {"--bag-size-sigma-list": "bag_std", "--alpha-list": "zipf"}
_KERNEL = {
    "--emb-weights-dtype": "weights_dtype",
    "--emb-output-dtype": "output_dtype",
    "--emb-pooling-mode": "pooling",
}
# FBGEMM's other flags are refused, unless their value is its default, which embbench uses anyway.
_ONLY_AT_DEFAULT = {
    "--emb-location": "device",
    "--emb-bounds-check": "1",
    "--bench-num-requests": "-1",
    "--bench-flush-gpu-cache-size": "0",
}


def _workload_flags() -> dict[str, options.Decorator]:
    flags = {
        "num_tables": options.option(
            _SECTION, "--num-tables", type=click.IntRange(min=1), required=True, help="Tables."
        )
    }
    for name, field in (_LISTS | _KERNEL).items():
        flags[field] = options.option(
            _SECTION,
            name,
            field,
            required=name in _REQUIRED_LISTS,
            metavar="N,N..." if name in _LISTS else FIELDS[field].metavar,
            help=f"As --{field.replace('_', '-')} of `run`.",
        )
    switches = {"--weighted": "weighted", "--emb-stochastic-rounding": "stochastic_rounding"}
    for name, field in switches.items():
        text = f"As --{field.replace('_', '-')} of `run`; off by default."
        flags[field] = options.option(_SECTION, name, field, is_flag=True, help=text)
    return flags


def _parse_workload(num_tables: int, **fields: Any) -> object:
    from embbench.sources.load import WorkloadOptions  # imports numpy, which --help does not need

    for name, field in _LISTS.items():
        fields[field] = _one_per_table(name, fields[field], num_tables)
    fields["zipf"] = [alpha if alpha > 1 else 0 for alpha in fields["zipf"]]
    given = {name: value for name, value in fields.items() if value is not None}
    return WorkloadOptions(overrides=given | {"name": "vbe"})


def _one_per_table(name: str, text: str | None, tables: int) -> list[float]:
    with blaming(name):
        items = values.listed(values.number())(0 if text in (None, "", "None") else text)
        if len(items) not in (1, tables):
            raise UserError(f"{text} has {len(items)} values, but --num-tables is {tables}")
    return list(items) * (tables // len(items))


def _flags_at_default(command: options.Command) -> options.Command:
    for name, default in _ONLY_AT_DEFAULT.items():
        add_flag = click.option(
            name, default=default, hidden=True, expose_value=False, callback=_refuse_unless_default
        )
        command = add_flag(command)
    return command


def _refuse_unless_default(_: click.Context, parameter: click.Parameter, value: str) -> None:
    if value.lower() != parameter.default:
        raise UserError(
            f"{parameter.opts[0]} {value} is not honoured by `embbench vbe`; "
            "see `embbench run --help`"
        )


def _refuse_unknown(_: click.Context, __: click.Parameter, unknown: tuple[str, ...]) -> None:
    if unknown:
        name = unknown[0].partition("=")[0]
        raise UserError(f"{name} is not honoured by `embbench vbe`; see `embbench vbe --help`")


@click.command(
    "vbe", cls=options.SectionedCommand, context_settings={"ignore_unknown_options": True}
)
@click.argument(
    "unknown",
    nargs=-1,
    metavar="",
    type=click.UNPROCESSED,
    expose_value=False,
    callback=_refuse_unknown,
)
@options.group("workloads", _parse_workload, _workload_flags())
@_flags_at_default
@options.option(
    _SECTION,
    "--bench-iterations",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    help="Samples of each case, shared among the processes.",
)
@options.option(
    _SECTION,
    "--bench-warmup-iterations",
    type=click.IntRange(min=0),
    default=0,
    help="Unrecorded calls in each process.",
)
@options.measuring_options(Settings(time_s=0, cache="warm"))
@options.format_option(options.REPORT_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    bench_iterations: int,
    bench_warmup_iterations: int,
    measuring: MeasureOptions,
    output_format: str,
    output: str,
) -> int:
    """`run`, with the flags of FBGEMM's vbe benchmark.

    As there, this is one rank, rowwise Adagrad, a warm cache and the fbgemm backend, and an alpha
    of 1 or less is uniform.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.runner.run import run

    settings = replace(
        measuring.settings,
        min_samples=math.ceil(bench_iterations / measuring.settings.processes),
        warmup_calls=bench_warmup_iterations,
    )
    measuring = replace(measuring, settings=settings, backends=measuring.backends or ("fbgemm",))
    outcome = run(workloads, measuring, output, PrintedProgress(output_format))
    return deliver_report(outcome, output_format)
