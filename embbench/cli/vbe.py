from typing import TYPE_CHECKING, Any

import click

from embbench.cli import fbgemm_fronts as fronts
from embbench.cli import options
from embbench.commands.options import MeasureOptions
from embbench.errors import UserError, blaming
from embbench.workload import values
from embbench.workload.spec import FIELDS

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions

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
_ONLY_AT_DEFAULT = {
    "--emb-location": "device",
    "--emb-bounds-check": "1",
    "--bench-num-requests": "-1",
    "--bench-flush-gpu-cache-size": "0",
}


def _workload_flags() -> dict[str, options.Decorator]:
    flags = {
        "num_tables": options.option(
            fronts.SECTION,
            "--num-tables",
            type=click.IntRange(min=1),
            required=True,
            help="Tables.",
        )
    }
    for name, field in (_LISTS | _KERNEL).items():
        flags[field] = options.option(
            fronts.SECTION,
            name,
            field,
            required=name in _REQUIRED_LISTS,
            metavar="N,N..." if name in _LISTS else FIELDS[field].metavar,
            help=f"As --{field.replace('_', '-')} of `run`.",
        )
    switches = {"--weighted": "weighted", "--emb-stochastic-rounding": "stochastic_rounding"}
    for name, field in switches.items():
        text = f"As --{field.replace('_', '-')} of `run`; off by default."
        flags[field] = options.option(fronts.SECTION, name, field, is_flag=True, help=text)
    return flags


def _parse_workload(num_tables: int, **fields: Any) -> object:
    from embbench.sources.load import WorkloadOptions  # imports numpy, which --help does not need

    with blaming("--num-tables"):
        values.check_features(num_tables)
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


@fronts.front(
    "vbe",
    _ONLY_AT_DEFAULT,
    "--num-tables 2 --batch-size-list 64,8 --embedding-dim-list 32 --bag-size-list 10 "
    "--num-embeddings-list 1000",
)
@options.group("workloads", _parse_workload, _workload_flags())
@fronts.iteration_flags(("--bench-iterations",), ("--bench-warmup-iterations",))
@fronts.measuring_options(MeasureOptions(("fbgemm",), settings=fronts.SETTINGS))
@options.printing_options(options.REPORT_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    iterations: int,
    warmups: int,
    measuring: MeasureOptions,
    printing: options.OutputOptions,
    output: str,
) -> int:
    """`run`, with the flags of FBGEMM's vbe benchmark.

    As there, this is one rank, rowwise Adagrad, a warm cache and the fbgemm backend, and an alpha
    of 1 or less is uniform.
    """
    return fronts.run_front(workloads, measuring, (iterations, warmups), printing, output)
