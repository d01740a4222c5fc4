from functools import partial
from typing import Any

import click

from embbench.cli import options
from embbench.cli.head_start import started_server
from embbench.errors import blaming
from embbench.report.records import Settings


@click.command("explain", cls=options.SectionedCommand)
@click.argument("source", metavar="[WORKLOAD]", required=False)
@options.workload_options
@options.measuring_options(Settings())
@options.format_option(*options.PAGE_FORMATS)
@options.output_option
@options.option(
    "Output",
    "--trace",
    "trace_file",
    type=options.PATH,
    help="Save the profiler's trace, for Perfetto.",
)
def command(source: str | None, **flags: Any) -> int:
    """Run a workload as VBE and padded, profile it, measure the machine's bandwidth, and say what follows."""
    server = started_server(flags)
    from embbench.cli.explanation import explain, twin_of
    from embbench.cli.measuring import make_request, measure_and_report
    from embbench.report.writing import check_writable
    from embbench.sources.load import load_one_workload

    workload = load_one_workload(source, flags)
    if trace_file := flags["trace_file"]:
        with blaming("--trace"):
            check_writable(trace_file)
    twin = twin_of(workload)
    return measure_and_report(
        server,
        make_request([workload, twin], flags),
        flags,
        partial(explain, workload, twin, trace_file),
    )
