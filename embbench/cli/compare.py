from pathlib import Path
from typing import Any

import click

from embbench.cli import options


@click.command("compare", cls=options.SectionedCommand)
@click.argument("base", type=options.PATH)
@click.argument("head", type=options.PATH)
@options.judging_options
@options.format_option(*options.PAGE_FORMATS)
def command(base: Path, head: Path, **flags: Any) -> int:
    """Judge two stored reports, or folders of reports, which are pooled.

    Exits with 1 if a case is slower, failed or went missing.
    """
    from embbench.analysis.comparison import Side, compare
    from embbench.analysis.verdicts import Tolerances
    from embbench.cli.verdict import deliver
    from embbench.report.reading import read_reports

    tolerances = Tolerances.parse(flags["tolerances"])
    sides = [Side(str(path), read_reports(path)) for path in (base, head)]
    comparison = compare(sides[0], sides[1], tolerances, allow_different=flags["allow_different"])
    return deliver(comparison, flags["output_format"], strict=flags["strict"])
