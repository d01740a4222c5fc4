"""A report as blocks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, starmap

from embbench.analysis.caveats import folded, named
from embbench.analysis.models import model_name, models_of_several_calls
from embbench.analysis.summary import longest_calls
from embbench.lists import distinct, grouped, listed
from embbench.notes import CPU_VBE, is_settled, sentences, with_subjects
from embbench.render.blocks import Block, Table, Text, View, warnings, with_rows
from embbench.render.views import explain
from embbench.render.views.params import (
    EACH_WORKLOAD,
    overall_table,
    params_view,
    suite_table,
    vbe_savings,
)
from embbench.render.views.ranks import counted_load, model_findings, rank_table, stragglers
from embbench.render.views.rerun import rerun_lines
from embbench.render.views.results_table import (
    headline,
    in_order,
    results_table,
    shortfalls,
)
from embbench.report.records import Case, Environment, Explanation, Report
from embbench.units import counted
from embbench.workload.spec import FIELDS
from embbench.workload.summary import Params

# The most rows of a table, and notes of one kind. Those of a screen keep it within 50 lines.
_DETAILED, _ROWS, _ROWS_EXPLAINED, _CALLS = 400, 8, 4, 6
_NOTES, _NOTES_ON_A_SCREEN = 12, 2


def report_view(report: Report, *, details: bool = False, path: str | None = None) -> View:
    """`path` is where the report is stored. A model or an explanation gets one screen, unless
    `details` asks for everything.
    """
    explanation, cases = report.explanation, in_order(report)
    explained = explanation or Explanation("")
    # The twin has the same params and notes.
    asked_for = [case for case in cases if case.workload != explained.twin] or cases
    params = {case.workload: report.workloads[case.workload].params for case in asked_for}
    in_models = {case.id for model in models_of_several_calls(report) for case in model.cases}
    calls = [case for case in cases if case.id in in_models]
    others = [case for case in asked_for if case.id not in in_models]
    conclusion = [
        *model_findings(report),
        *stragglers(report),
        *(map(Text, explanation.findings) if explanation else headline(others)),
        *shortfalls(report),
    ]
    fits_a_screen = bool(calls or explanation) and not details
    rows = _DETAILED if details else _ROWS_EXPLAINED if explanation else _ROWS
    if details:
        times = [results_table(report, cases, details=True)]
    elif explanation:
        times = [_longest(report, others, rows)]
    else:
        times = [_longest(report, calls, _CALLS), results_table(report, others)]
    tables = [
        explain.table_costs(explained, 2 * rows),
        rank_table(report, rows, details=details),
        *times,
        vbe_savings(explained.vbe_savings, rows),
        explain.vbe_contests(explained.deduplication, rows),
    ]

    background: list[Block] = [_environment(report.environment, details)]
    if not fits_a_screen:
        tables += explain.detailed_passes(report, explained)
        background += [*_params(params, details), *counted_load(report)]
    most_notes = _DETAILED if details else _NOTES_ON_A_SCREEN if fits_a_screen else _NOTES
    notes = [
        *_notes_on_the_run(report, list(params), conclusion, most_notes),
        *_notes_on_cases(report, details, path),
    ]
    backends = listed((case.backend for case in report.cases), "backends")
    what = listed((model_name(report, name) for name in params), "workloads")
    title = (
        f"{what}: {backends} on {report.gpu.name if report.gpu else 'a CPU'}, {report.created[:10]}"
    )
    return View(
        with_rows(*tables), conclusion, notes, background, title, fits_a_screen=fits_a_screen
    )


def _longest(report: Report, cases: list[Case], most_rows: int) -> Table:
    if len(cases) <= most_rows:
        return results_table(report, cases)
    shown = longest_calls(report, cases, most_rows)
    title = f"The calls that add most ({len(shown)} of {len(cases):,} cases; --details shows all)"
    return replace(results_table(report, shown), title=title)


def _params(params: dict[str, Params], details: bool) -> list[Table]:
    if details:
        return [table for item in params.items() for table in params_view(*item, details=True)]
    if len(params) > 1:
        return [suite_table(params, EACH_WORKLOAD)]
    return list(starmap(overall_table, params.items()))


def _environment(environment: Environment, details: bool) -> Text:
    """Without `details`, only what the user chose: the machine, the commit and the switches."""
    hardware, git = environment.hardware, environment.git
    machine = hardware.gpu.name if hardware.gpu else f"{hardware.cpu}, {hardware.cores:g} cores"
    threads = counted(environment.threads, "thread")
    parts = [f"{environment.device} ({machine}), {threads}, {environment.cache} cache"]
    if git:
        parts.append(f"commit {git.commit[:8]}{' with uncommitted changes' if git.dirty else ''}")
    if details:
        parts.append(", ".join(map(" ".join, environment.versions.items())))
    if environment.switches:
        parts.append(" ".join(map("=".join, environment.switches.items())))
    return Text(f"Measured on {'; '.join(parts)}", "faint")


def _notes_on_the_run(
    report: Report, names: list[str], conclusion: list[Text], most_of_a_kind: int
) -> Iterator[Text]:
    """Each note of the run and of its workloads once, with what it is about unless that is all."""
    said = " ".join(
        [line.text for line in conclusion] + [case.reason or "" for case in report.cases]
    )
    holders = []
    for model, calls in grouped(names, partial(model_name, report)).items():
        notes = distinct(note for name in calls for note in report.workloads[name].caveats)
        # Where a substitute matters, it is the reason why a case was declined.
        news = [note for note in notes if not is_settled(note, FIELDS) and note.text not in said]
        holders.append(([model], news))
    notes = distinct(chain(*with_subjects(holders), report.caveats))
    for of_a_kind in grouped(notes, lambda note: note.kind).values():
        yield from warnings(sentences(of_a_kind[:most_of_a_kind]))
        if more := of_a_kind[most_of_a_kind:]:
            yield Text(f"--details shows {len(more):,} more of that kind.", "warning")


def _notes_on_cases(report: Report, details: bool, path: str | None) -> Iterator[Text]:
    """Under each reason for a failure stands the command that reruns the first case with it."""
    notes = [(case.id, note) for case in report.cases for note in case.caveats]
    for text in sentences(note for _, note in notes if note.kind == CPU_VBE):
        yield Text(f"* {text} --layout padded times it without VBE.", "warning")
    notes = [(case_id, note) for case_id, note in notes if note.kind != CPU_VBE]
    lines = [f"{case_id}: {note.text}" for case_id, note in notes] if details else folded(notes)
    yield from warnings(lines)

    not_run = [case for case in report.cases if case.status != "ok"]
    not_run.sort(key=lambda case: case.status == "failed")
    for reason, cases in grouped(not_run, lambda case: f"{case.status}: {case.reason}").items():
        has_failed, ids = cases[0].status == "failed", [case.id for case in cases]
        subject = listed(ids) if details else named(ids)
        yield Text(f"{subject}: {reason}", "bad" if has_failed else "warning")
        if has_failed and path:
            yield from rerun_lines(report, cases[0], path)
