from dataclasses import replace
from typing import TYPE_CHECKING, Any

from embbench.cli import fbgemm_fronts as fronts
from embbench.cli import options
from embbench.commands.options import MeasureOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions

_ONLY_AT_DEFAULT = {"--reuse": "0", "--managed": "device", "--num-threads": "1", "--copies": "1"}
_FLAGS = fronts.table_flags(weights_dtype="int4", output_dtype="fp16") | {
    "row_wise": fronts.flag(
        "--row-wise/--no-row-wise", default=True, help="Has no effect, as in FBGEMM."
    )
}


def _parse_workload(row_wise: bool, **flags: Any) -> object:
    from embbench.sources.load import WorkloadOptions  # imports numpy, which --help does not need

    fields = fronts.table_fields(dim_multiple=8, **flags)
    return WorkloadOptions(overrides=fields | {"name": "nbit-cpu", "index_dtype": "int32"})


@fronts.front(
    "nbit-cpu", _ONLY_AT_DEFAULT, "--num-tables 4 --batch-size 64 --weights-precision int8"
)
@options.group("workloads", _parse_workload, _FLAGS)
@fronts.iteration_flags(("--iters",), ("--warmup-runs",))
@fronts.measuring_options(
    MeasureOptions(("fbgemm-nbit",), ("forward",), replace(fronts.SETTINGS, device="cpu"))
)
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
    """`run`, with the flags of FBGEMM's nbit-cpu benchmark.

    As there, this is the inference module's forward on the CPU, on one fixed batch with int32
    indices.
    """
    return fronts.run_front(workloads, measuring, (iterations, warmups), printing, output)
