"""One self-contained page: the blocks of a view, and plots of the same result.

It loads nothing and runs nothing.
"""

from collections.abc import Sequence

import jinja2

from embbench.analysis.comparison import Comparison
from embbench.analysis.history import History
from embbench.render import comparison_plots, report_plots
from embbench.render.blocks import Block, Grid, Table, as_text, printable
from embbench.render.comparison_view import summary_line
from embbench.render.plotting import Plot, style
from embbench.report.records import Report


def to_html(result: object, blocks: Sequence[Block]) -> str:
    with style():
        title, lead, plots = _parts(result)
    loader = jinja2.PackageLoader("embbench.render", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "as_text": as_text}
    environment.tests["table"] = lambda block: isinstance(block, Table)
    # The heat map shows the whole of what a grid summarises.
    shown = [block for block in blocks if not isinstance(block, Grid)]
    page = environment.get_template("page.html").render(
        title=title, lead=lead, plots=plots, blocks=shown
    )
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _parts(result: object) -> tuple[str, list[str], list[Plot]]:
    """The page's title, the lines that lead it, and its plots."""
    if isinstance(result, Report):
        lead = result.explanation.findings if result.explanation else []
        return f"embbench report, {result.created[:10]}", lead, list(report_plots.plots(result))
    if isinstance(result, Comparison):
        return (
            "embbench comparison",
            [summary_line(result)],
            list(comparison_plots.ratio_plots(result)),
        )
    assert isinstance(result, History)
    return (
        f"embbench history of {result.reports:,} reports",
        [result.conclusion],
        list(comparison_plots.trend_plots(result)),
    )
