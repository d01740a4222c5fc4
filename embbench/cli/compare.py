from pathlib import Path

import click

from embbench.analysis.compare.options import JudgeOptions
from embbench.cli import options
from embbench.commands.options import COMPARE, CONFIRM, ConfirmOptions


@options.command(
    "compare", "base.json head.json --tolerance 10", "yesterday.json today.json --confirm"
)
@click.argument("base", type=options.PATH)
@click.argument("head", type=options.PATH)
@options.declared("judging", COMPARE)
@options.declared("confirming", CONFIRM)
@options.format_option(options.PAGE_FORMATS)
def command(
    base: Path,
    head: Path,
    judging: JudgeOptions,
    confirming: ConfirmOptions,
    output_format: str,
) -> int:
    """Judge two stored reports, or folders of reports, which are pooled.

    With --confirm, the cases that they cannot clear are measured again in pairs. Exits with 1 if a
    case is slower, failed or went missing, and with
    3 if a report is incomplete or a case undecided.

    Given two files of `params -o`, it says which features grew or shrank, and exits with 1 if any.
    """
    from embbench.analysis.compare.comparison import NotComparableError
    from embbench.cli.progress import PrintedProgress
    from embbench.cli.verdicts import deliver_comparison
    from embbench.commands.compare import compare

    try:
        comparison = compare(base, head, judging, confirming, PrintedProgress())
    except NotComparableError as error:
        if error.sizes:
            deliver_comparison(error.sizes, output_format)
        raise
    return deliver_comparison(comparison, output_format)
