"""Blocks as HTML: in a notebook's cell, or with plots as a page that loads and runs nothing."""

from collections.abc import Iterable

import jinja2

from embbench.render.blocks import Block, Label, Table, View, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("embbench.render.formats", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["printable"] = printable
_TEMPLATES.tests["table"] = lambda block: isinstance(block, Table)
_TEMPLATES.tests["numeric"] = lambda column: not isinstance(column, Label)
# The classes keep dollar signs in names from being set as mathematics.
_CELL = """{% from "blocks.html" import draw %}
<div class="tex2jax_ignore mathjax_ignore">{{ draw(blocks, "h4") }}</div>"""


def for_notebook(blocks: Iterable[Block]) -> str:
    return _TEMPLATES.from_string(_CELL).render(blocks=blocks)


def to_html(result: object, view: View) -> str:
    from embbench.render.plots import plots_of  # matplotlib is slow to import

    page = _TEMPLATES.get_template("page.html").render(view=view, plots=plots_of(result))
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"
