from typing import TYPE_CHECKING

from embbench.cli import options
from embbench.commands.options import RUN, MeasureOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command(
    "run",
    "--batch-sizes '512,64;8,2048' -o sizes.json",
    "sizes.csv --backend torch --sweep dim=32,128",
    "criteo-kaggle --max-rows 200000",
    "planner.log --sweep owner=0-7 --batch-size 8 --max-rows 10000",
    common="--batch-sizes --rows --dim --bag-size --sweep --backend --phase --device --format -o",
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

    WORKLOAD is a preset (see `embbench list`), or a file of your own: a table or log of batch
    sizes, a spec, a report, a capture, saved batches, an FBGEMM config, TorchRec's planner
    statistics or a Kineto trace. Flags override what it says. If you give neither a WORKLOAD nor
    batch sizes, the preset `small` runs.
    """
    from embbench.cli.delivery import deliver_report
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.run import run

    outcome = run(workloads, measuring, output, PrintedProgress(printing.format))
    return deliver_report(outcome, printing)
