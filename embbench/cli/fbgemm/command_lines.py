import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from embbench.cli import fbgemm_fronts as fronts
from embbench.cli import options
from embbench.commands.options import MeasureOptions
from embbench.errors import UserError

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions

_BOUNDS_CHECK = "FBGEMM_TBE_BOUNDS_CHECK_MODE"
_NO_CHECK, _WARNING = 3, 1
_PLACEMENTS = {"device": "device", "managed": "uvm", "managed_caching": "uvm-cached"}
_ONLY_AT_DEFAULT = {
    "--reuse": "0",
    "--flush-gpu-cache-size-mb": "0",
    "--bench-flush-gpu-cache-size": "0",
    "--emb-op-type": "split",
    "--tbe-offsets-dtype": "64",
}
# FBGEMM has two scripts with this command. These are the newer one's names for the same things.
_NEWER_NAMES = {
    "--tbe-num-tables": "--num-tables",
    "--tbe-num-embeddings": "--num-embeddings",
    "--tbe-embedding-dim": "--embedding-dim",
    "--tbe-batch-size": "--batch-size",
    "--tbe-pooling-size": "--bag-size",
    "--tbe-weighted": "--weighted",
    "--tbe-indices-dtype": "--indices-dtype",
    "--emb-weights-dtype": "--weights-precision",
    "--emb-output-dtype": "--output-dtype",
    "--emb-pooling-mode": "--pooling",
    "--emb-stochastic-rounding": "--stoc",
    "--emb-location": "--managed",
    "--emb-bounds-check": "--bounds-check-mode",
    "--bench-iterations": "--iters",
    "--bench-warmup-iterations": "--warmup-runs",
    "--bench-num-requests": "--num-requests",
}
_NEWER_ZIPF = (0.1, 0.1)
_OF_THE_KERNEL = ("pooling", "weights_dtype", "output_dtype", "stochastic_rounding")
_FLAGS = fronts.table_flags(weights_dtype="fp32", output_dtype="fp32") | {
    "row_wise": fronts.flag(
        "--row-wise/--no-row-wise", default=True, help="Rowwise or element-wise Adagrad."
    ),
    "managed": fronts.flag(
        "--managed",
        type=click.Choice(list(_PLACEMENTS), case_sensitive=False),
        default="device",
        help="Where the tables live.",
    ),
    "cache_ratio": fronts.flag(
        "--cache-load-factor",
        "cache_ratio",
        default=0.2,
        help="The share of rows in the cache of managed_caching.",
    ),
    "indices_dtype": fronts.flag(
        "--indices-dtype", type=click.Choice(["32", "64"]), default="64", help="Bits of an index."
    ),
    "num_requests": fronts.flag(
        "--num-requests", default=-1, help="Different batches; -1 is embbench's three."
    ),
    "tbe_indices_zipf": fronts.flag(
        "--tbe-indices-zipf",
        type=(float, float),
        metavar="Q S",
        help="The newer script's skew, (k + Q)^-S.",
    ),
    "tbe_config": fronts.flag(
        "--tbe-config", metavar="FILE", help="A TBEDataConfig, in place of the flags of shape."
    ),
}


class _EitherScript(options.SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        parts = [argument.partition("=") for argument in args]
        ctx.meta["is_newer"] = any(
            name.startswith(("--tbe-", "--emb-", "--bench-")) for name, *_ in parts
        )
        renamed = [_NEWER_NAMES.get(name, name) + equals + value for name, equals, value in parts]
        return super().parse_args(ctx, renamed)


def _is_newer_script() -> bool:
    return bool(click.get_current_context().meta["is_newer"])


def _parse_workload(
    row_wise: bool,
    managed: str,
    cache_ratio: float,
    indices_dtype: str,
    num_requests: int,
    tbe_indices_zipf: tuple[float, float] | None,
    tbe_config: str | None,
    **flags: Any,
) -> object:
    from embbench.sources.load import WorkloadOptions  # imports numpy, which --help does not need

    kernel = {name: flags[name] for name in _OF_THE_KERNEL} | {
        "optimizer": "rowwise-adagrad" if row_wise else "adagrad",
        "placement": _PLACEMENTS[managed],
        "cache_ratio": cache_ratio,
        "batches": None if num_requests == -1 else num_requests,
    }
    if tbe_config:
        return WorkloadOptions((tbe_config,), kernel)
    fields = fronts.table_fields(dim_multiple=4, **flags)
    if _is_newer_script():
        if fields["zipf"]:
            raise UserError("--alpha is the older script's flag; here use --tbe-indices-zipf Q S")
        fields["zipf_offset"], fields["zipf"] = tbe_indices_zipf or _NEWER_ZIPF
    fields |= {
        "name": "device",
        "index_dtype": f"int{indices_dtype}",
        "weight_gradients": flags["weighted"],  # which FBGEMM's script pays for
    }
    return WorkloadOptions(overrides=fields | kernel)


@contextmanager
def _checking_bounds(mode: int) -> Iterator[None]:
    """Workers inherit the variable, and the report records it. One that is already set wins."""
    is_ours = _BOUNDS_CHECK not in os.environ and mode != _WARNING
    if is_ours:
        os.environ[_BOUNDS_CHECK] = str(mode)
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_BOUNDS_CHECK]


@fronts.front(
    "device", _ONLY_AT_DEFAULT, "--num-tables 4 --batch-size 64 --alpha 1.15", _EitherScript
)
@options.group("workloads", _parse_workload, _FLAGS)
@fronts.flag(
    "--bounds-check-mode",
    type=click.IntRange(0, 3),
    help="FBGEMM's BoundsCheckMode.  [default: 3, none; with the newer script's flags 1]",
)
@fronts.iteration_flags(("--iters",), ("--warmup-runs",))
@fronts.measuring_options(MeasureOptions(("fbgemm",), settings=fronts.SETTINGS))
@options.printing_options(options.REPORT_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    bounds_check_mode: int | None,
    iterations: int,
    warmups: int,
    measuring: MeasureOptions,
    printing: options.OutputOptions,
    output: str,
) -> int:
    """`run`, with the flags of FBGEMM's device benchmark.

    As there, this is the training module on one fixed batch, with a warm cache. The --tbe-, --emb-
    and --bench- names that FBGEMM's newer script has for these flags are taken too.
    """
    if bounds_check_mode is None:
        bounds_check_mode = _WARNING if _is_newer_script() else _NO_CHECK
    elif (exported := os.environ.get(_BOUNDS_CHECK)) not in (None, str(bounds_check_mode)):
        raise UserError(
            f"{_BOUNDS_CHECK}={exported} would overrule --bounds-check-mode {bounds_check_mode}; "
            "unset it, or drop the flag"
        )
    with _checking_bounds(bounds_check_mode):
        return fronts.run_front(workloads, measuring, (iterations, warmups), printing, output)
