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
@options.printing_options(options.PAGE_FORMATS)
def command(
    base: Path,
    head: Path,
    judging: JudgeOptions,
    confirming: ConfirmOptions,
    printing: options.OutputOptions,
) -> int:
    """Say whether the report HEAD is slower than the report BASE.

    BASE and HEAD may be folders of reports, which are pooled. --confirm measures the doubtful cases
    again, side by side. The exit code is 1 if a case is slower, fails or is missing in HEAD, and 3
    if one looks slower without proof, or the reports are too incomplete to tell.

    Given two files of `params -o`, it says which features grew or shrank, and exits with 1 if
    any did.
    """
    from embbench.analysis.compare.comparable import NotComparableError
    from embbench.cli.progress import PrintedProgress
    from embbench.cli.verdicts import deliver_comparison
    from embbench.commands.stored import compare

    try:
        comparison = compare(base, head, judging, confirming, PrintedProgress())
    except NotComparableError as error:
        if error.sizes:
            deliver_comparison(error.sizes, printing)
        raise
    return deliver_comparison(comparison, printing)
