from pathlib import Path
from typing import TYPE_CHECKING

import click

from embbench.cli import options

if TYPE_CHECKING:
    from embbench.analysis.verdicts import JudgeOptions


@click.command("compare", cls=options.SectionedCommand)
@click.argument("base", type=options.PATH)
@click.argument("head", type=options.PATH)
@options.judging_options(gates=True)
@options.format_option(options.PAGE_FORMATS)
def command(base: Path, head: Path, judging: "JudgeOptions", output_format: str) -> int:
    """Judge two stored reports, or folders of reports, which are pooled.

    Exits with 1 if a case is slower, failed or went missing.
    """
    from embbench.cli.delivery import deliver_comparison
    from embbench.runner.stored import compare

    return deliver_comparison(compare(base, head, judging), output_format, strict=judging.strict)
