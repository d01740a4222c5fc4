"""How each kind of result is shown, in a terminal, a file or a notebook alike.

Each function imports its own views, since a comparison's need SciPy and `run` must start without.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embbench import exits
from embbench.backends.registry import known_backends
from embbench.errors import UserError
from embbench.render.blocks import Cells, Label, Row, Text, Tone, View, table_of

if TYPE_CHECKING:
    from embbench.analysis.compare.comparison import Comparison
    from embbench.report.records import Report
    from embbench.report.stored_params import StoredParams
    from embbench.workload.steps import StepSizes


@dataclass(frozen=True)
class Answer:
    """A result in each of its forms. The view and the rows are built only when asked for."""

    data: object  # as JSON
    view: Callable[[], View] = partial(View, ())
    rows: Callable[[], Sequence[Row]] = list  # as CSV, or as a frame
    asides: Sequence[str] = ()  # notes that the format has no room for, and so go to stderr
    plotted: object = None  # on a page, where that is not `data`


@dataclass
class Front:
    """Whom a command's body works for. This one is Python's: it keeps the result, and is silent."""

    format: str = "html"  # as in a notebook
    details: bool = False
    output: str | None = None  # where to save
    default_folder: str | None = None  # where reports go without that, if anywhere
    inputs: Sequence[Path] = ()  # the files read so far, which no output may replace
    result: Any = None
    error: str = "only rank 0 gets the result"

    def deliver(self, answer: Answer, result: object = None) -> None:
        """`result` is what Python gets, where that is more than the answer's data."""
        self.result = result or answer.data

    def fail(self, message: str) -> None:
        """An error that cannot be raised, since other ranks still wait for this one."""
        self.error = message

    def say(self, message: str, tone: Tone = "plain") -> None:
        """A line for the user."""

    def begin(self, doing: str) -> None:
        """What starts now. A log mentions it only if the command has long been silent."""


def of_report(report: "Report", front: Front, path: str | None = None) -> Answer:
    from embbench.render.formats.exports import EXPORTS, notes_left_out
    from embbench.render.views.report import report_view
    from embbench.render.views.rows import report_rows

    if export := EXPORTS.get(front.format):
        return Answer(export(report), asides=notes_left_out(report, front.format))
    view = partial(report_view, report, details=front.details, path=path)
    return Answer(report, view, partial(report_rows, report))


def of_params(stored: "StoredParams", front: Front, jobs: Mapping[str, "StepSizes"]) -> Answer:
    """`jobs` are the sizes of every step, which stored params do not hold."""
    from embbench.render.formats.exports import EXPORTS
    from embbench.render.views.params import params_page
    from embbench.render.views.rows import params_rows

    if front.format in EXPORTS:
        raise UserError(f"--format {front.format} exports times, and params have none")
    view = partial(params_page, stored, details=front.details)
    answer = Answer(stored.json_keys(), view, partial(params_rows, stored), plotted=(stored, jobs))
    if front.format in ("markdown", "html"):
        return answer
    page = view()  # in a terminal too, the findings come first
    view = partial(View, [*page.conclusion, *page.results])
    return replace(answer, view=view, asides=[note.text for note in page.notes])


def of_comparison(
    comparison: "Comparison", front: Front, reruns: Mapping[str, list[Text]] | None = None
) -> Answer:
    from embbench.render.views.comparison import comparison_rows, comparison_view

    view = partial(comparison_view, comparison, reruns, details=front.details)
    return Answer(comparison, view, partial(comparison_rows, comparison))


def list_names(front: Front) -> int:
    from embbench.workload.presets import PRESETS

    kinds: dict[str, Mapping[str, Any]] = {"preset": PRESETS, "backend": known_backends()}
    data, tables, rows = {}, [], []
    for kind, entries in kinds.items():
        items = [{"name": name, "description": each.description} for name, each in entries.items()]
        data[f"{kind}s"] = items
        cells: list[Cells] = [
            {Label("name"): name, Label("what it is"): each.description}
            for name, each in entries.items()
        ]
        tables.append(table_of(f"{kind.title()}s", cells))
        rows += [{"kind": kind} | item for item in items]
    front.deliver(Answer(data, partial(View, tables), rows.copy))
    return exits.OK
