from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.commands.options import RUN, MeasureOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command(
    "run",
    "criteo-kaggle --max-rows 200000",
    "--batch-sizes '512,64;8,2048' --sweep dim=32,128 -o sizes.json",
    "planner.log --sweep owner=0-7 --batch-size 8 --max-rows 10000",
)
@options.workload_options()
@options.declared("measuring", RUN)
@options.printing_options(options.REPORT_FORMATS)
@options.output_option
def command(
    workloads: "WorkloadOptions",
    measuring: MeasureOptions,
    printing: options.OutputOptions,
    output: str,
) -> int:
    """Verify and time kernels, print tables and save a report.

    WORKLOAD is a preset's name or a file: a spec, a report, a size table, an FBGEMM config, saved
    batches, a capture or its folder, TorchRec's planner statistics, or a Kineto trace. Flags
    override its fields. Without one it is the preset `small`, or with --batch-sizes or
    --features a workload of plain defaults.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.run import run

    outcome = run(workloads, measuring, output, PrintedProgress(printing.format))
    return deliver_report(outcome, printing)
