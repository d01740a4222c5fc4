from typing import Any

import click

from embbench.cli import options
from embbench.report.records import Settings


@click.command("ab", cls=options.SectionedCommand)
@click.argument("base")
@click.argument("head")
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@options.workload_options
@options.measuring_options(
    Settings(processes=40, time_s=0.15), "Most pairs of fresh processes for each case."
)
@options.option(
    "Measuring",
    "--build",
    metavar="COMMAND",
    help="A shell command to run in each git: side's worktree.",
)
@options.judging_options
@options.format_option(*options.PAGE_FORMATS)
@options.option(
    "Output",
    "-o",
    "--output",
    metavar="PATH",
    help="A folder for base.json and head.json, or NAME.json for two files.",
)
def command(base: str, head: str, names: tuple[str, ...], **flags: Any) -> int:
    """Measure two sides in turn, now, on the same inputs, and judge them.

    A side is python:PATH (another environment, which need not have embbench), git:REV (a temporary worktree, first
    on the workers' import path) or backend:NAME. Exits with 1 if a case is slower, failed or went missing.
    """
    from embbench.cli.contest import hold_contest
    from embbench.cli.measuring import make_request
    from embbench.runner.sides import parse_side
    from embbench.sources.load import load_workloads

    return hold_contest(
        [parse_side(base), parse_side(head)],
        make_request(load_workloads(names, flags), flags),
        flags,
    )
