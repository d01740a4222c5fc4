"""One self-contained page: the blocks of a view, and plots of the same result.

It loads nothing and runs nothing.
"""

from collections.abc import Iterator

import jinja2

from embbench.analysis.compare.comparison import Comparison
from embbench.analysis.history.series import History
from embbench.render.blocks import Grid, Table, as_text, printable
from embbench.render.plots import comparison as comparison_plots
from embbench.render.plots import params as params_plots
from embbench.render.plots import report as report_plots
from embbench.render.plots.plotting import Plot, style
from embbench.render.view import View
from embbench.report.records import Report


def to_html(result: object, view: View) -> str:
    with style():
        plots = list(_plots(result))
    loader = jinja2.PackageLoader("embbench.render.formats", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "as_text": as_text}
    environment.tests["table"] = lambda block: isinstance(block, Table)
    # The heat map shows the whole of what a grid summarises.
    results, background = (
        [block for block in blocks if not isinstance(block, Grid)]
        for blocks in (view.results, view.background)
    )
    page = environment.get_template("page.html").render(
        view=view, results=results, plots=plots, background=background
    )
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _plots(result: object) -> Iterator[Plot]:
    if isinstance(result, Report):
        return report_plots.plots(result)
    if isinstance(result, Comparison):
        return comparison_plots.ratio_plots(result)
    if isinstance(result, History):
        return comparison_plots.trend_plots(result)
    return params_plots.plots(*result) if isinstance(result, tuple) else iter(())
