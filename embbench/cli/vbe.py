from typing import Any

import click

from embbench.cli import options
from embbench.cli.head_start import started_server
from embbench.errors import UserError, blaming
from embbench.report.records import Settings
from embbench.workload import values
from embbench.workload.spec import FIELDS

_LISTS = {
    "--batch-size-list": "batch_sizes",
    "--embedding-dim-list": "dim",
    "--bag-size-list": "bag_size",
    "--num-embeddings-list": "rows",
    "--bag-size-sigma-list": "bag_std",
    "--alpha-list": "zipf",
}
_KERNEL = {
    "--emb-weights-dtype": "weights_dtype",
    "--emb-output-dtype": "output_dtype",
    "--emb-pooling-mode": "pooling",
}
# FBGEMM's other flags are refused, unless their value is its default, which is what embbench does anyway.
_ONLY_AT_DEFAULT = {
    "--emb-location": "device",
    "--emb-bounds-check": "1",
    "--bench-num-requests": "-1",
}
_ONLY_AT_DEFAULT["--bench-flush-gpu-cache-size"] = "0"


def _fbgemm_options(command: options.F) -> options.F:
    for name, field in reversed((_LISTS | _KERNEL).items()):
        is_required = name in _LISTS and field not in ("bag_std", "zipf")
        metavar = "N,N..." if name in _LISTS else FIELDS[field].metavar
        command = options.option(
            "FBGEMM's flags", name, field, required=is_required, metavar=metavar
        )(command)
    for name, default in _ONLY_AT_DEFAULT.items():
        command = click.option(
            name, default=default, hidden=True, expose_value=False, callback=_refuse_unless_default
        )(command)
    return command


def _refuse_unless_default(_: click.Context, parameter: click.Parameter, value: str) -> None:
    if value.lower() != parameter.default:
        raise UserError(
            f"{parameter.opts[0]} {value} is not honoured by `embbench vbe`; see `embbench run --help`"
        )


@click.command(
    "vbe", cls=options.SectionedCommand, context_settings={"ignore_unknown_options": True}
)
@click.argument("unknown", nargs=-1, metavar="", type=click.UNPROCESSED)
@options.option("FBGEMM's flags", "--num-tables", type=click.IntRange(min=1), required=True)
@_fbgemm_options
@options.option("FBGEMM's flags", "--weighted", is_flag=True)
@options.option("FBGEMM's flags", "--emb-stochastic-rounding", "stochastic_rounding", is_flag=True)
@options.option(
    "FBGEMM's flags",
    "--bench-iterations",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
)
@options.option(
    "FBGEMM's flags",
    "--bench-warmup-iterations",
    "warmup_calls",
    type=click.IntRange(min=0),
    default=0,
)
@options.measuring_options(Settings(time_s=0, cache="warm"))
@options.format_option(*options.REPORT_FORMATS)
@options.output_option
def command(unknown: tuple[str, ...], num_tables: int, bench_iterations: int, **flags: Any) -> int:
    """`run`, with the flags of FBGEMM's vbe benchmark: one rank, rowwise Adagrad, a warm cache, the fbgemm backend.

    The iterations are shared among the processes. An alpha of 1 or less is uniform, as it is there.
    """
    server = started_server(flags)
    from embbench.cli.measuring import make_request, measure_and_report
    from embbench.sources.load import load_workloads

    if unknown:
        raise UserError(
            f"{unknown[0].partition('=')[0]} is not honoured by `embbench vbe`; see `embbench vbe --help`"
        )
    flags |= {
        field: _one_per_table(name, flags[field], num_tables) for name, field in _LISTS.items()
    }
    flags["zipf"] = [alpha if alpha > 1 else 0 for alpha in flags["zipf"]]
    flags["min_samples"] = -(-bench_iterations // flags["processes"])
    flags |= {"name": "vbe", "backends": flags["backends"] or ("fbgemm",)}
    return measure_and_report(server, make_request(load_workloads([], flags), flags), flags)


def _one_per_table(name: str, text: str | None, tables: int) -> list[float]:
    with blaming(name):
        items = values.listed(values.number())(0 if text in (None, "", "None") else text)
        if len(items) not in (1, tables):
            raise UserError(f"{text} has {len(items)} values, but --num-tables is {tables}")
    return list(items) * (tables // len(items))
