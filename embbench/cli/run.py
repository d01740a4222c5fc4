from typing import Any

import click

from embbench.cli import options
from embbench.cli.head_start import started_server
from embbench.report.records import Settings


@click.command("run", cls=options.SectionedCommand)
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@options.workload_options
@options.measuring_options(Settings())
@options.format_option(*options.REPORT_FORMATS)
@options.output_option
def command(names: tuple[str, ...], **flags: Any) -> int:
    """Verify and time kernels, print tables and save a report.

    WORKLOAD is a preset's name or a file: a spec, a report, an FBGEMM config, a trace or a capture. Flags override
    its fields. Without one it is the preset `small`, or with --batch-sizes or --features a workload of plain defaults.
    """
    server = started_server(flags)
    from embbench.cli.measuring import make_request, measure_and_report
    from embbench.sources.load import load_workloads

    return measure_and_report(server, make_request(load_workloads(names, flags), flags), flags)
