"""What a run found, in a sentence or two."""

from collections.abc import Iterator

from embbench.analysis.caveats import named
from embbench.analysis.summary import fastest_backends, in_fullest_phase
from embbench.lists import grouped, listed
from embbench.render.blocks import Text
from embbench.render.views.results_table import backend_cell
from embbench.report.records import Case, Report
from embbench.units import counted, duration


def headline(cases: list[Case]) -> list[Text]:
    """Which backend is the fastest, or the times where none has a rival."""
    text = " ".join(_wins(cases)) or " ".join(_times(cases))
    return [Text(text, "strong")] if text else []


def shortfalls(report: Report) -> Iterator[Text]:
    cases = report.cases
    if declined := sum(case.status == "unsupported" for case in cases):
        yield Text(f"{declined:,} of {counted(len(cases), 'case')} could not run.", "warning")
    if failed := [case.id for case in cases if case.status == "failed"]:
        yield Text(f"Failed: {named(failed)}.", "bad")
    if not report.complete:
        yield Text("Incomplete: the run stopped early, so cases or processes are missing.", "bad")


def _wins(cases: list[Case]) -> Iterator[str]:
    """There is a contest for each workload and phase."""
    winners = fastest_backends(cases)
    is_one_workload = len({case.workload for case in cases}) == 1
    for backend, won in grouped(
        winners, lambda work: getattr(winners[work], "backend", "")
    ).items():
        where = f"{len(won):,} of {counted(len(winners), 'comparison')}"
        if is_one_workload:
            where = listed(phase for _, phase in won)
        if backend:
            name = backend_cell(*(case for case in cases if case.backend == backend)).text
            yield f"{name} is the fastest in {where}."
        else:
            yield f"Cannot tell which backend is the fastest in {where}; more --processes may."


def _times(cases: list[Case]) -> Iterator[str]:
    for of_backend in grouped(in_fullest_phase(cases), lambda case: case.backend).values():
        quickest, *others = map(duration, sorted(case.time_us for case in of_backend))
        span = f"from {quickest} to {others[-1]}" if others else quickest
        yield f"{backend_cell(*of_backend).text} {of_backend[0].phase} takes {span}."
