"""The evidence for `explain`'s findings: the tables' costs, VBE's worth, and the measured times."""

from collections.abc import Iterator, Sequence
from textwrap import wrap
from typing import TypeVar

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.findings import table_labels
from embbench.render.blocks import Column, Table, Text, as_text, label_column
from embbench.render.views.explain_details import ratio_interval
from embbench.render.views.results_table import interval_text, marked_backend
from embbench.report.explanation import Deduplication, Explanation, TableTime
from embbench.report.records import Interval, Report
from embbench.units import counted, duration, listed, significant

T = TypeVar("T")
Cells = list[str | Text]

_ROWS_IN_DETAIL = 40
_MOST_OWNERS = 4
# Without --details, the tables and notes are cut to this many lines of a pipe's width. That leaves
# room within 50 for the machine's line and for the messages on progress.
_MOST_LINES = 43
_WIDTH = 118
_LINES_KEPT_FOR_NOTES = 5


def answers(report: Report) -> Iterator[Table]:
    """Under --details."""
    if explanation := report.explanation:
        if explanation.tables:
            yield _table_costs(explanation, _ROWS_IN_DETAIL)
        if explanation.deduplication:
            yield _deduplication(explanation.deduplication, _ROWS_IN_DETAIL, details=True)


def shortened(
    report: Report, always_shown: Sequence[Text], notes: list[Text]
) -> tuple[list[Table], list[Text]]:
    """As many rows and notes as fit beside the lines that are always shown."""
    room = _MOST_LINES - _lines(always_shown)
    for most_rows in (10, 8, 6, 4, 2):
        tables = list(_short_tables(report, most_rows))
        left = room - sum(4 + len(table.rows) + _lines(table.notes) for table in tables)
        if left >= min(_LINES_KEPT_FOR_NOTES, _lines(notes)):
            break
    kept = len(notes)
    while kept and _lines(notes[:kept]) + (kept < len(notes)) > left:
        kept -= 1
    more = Text(f"--details shows {counted(len(notes) - kept, 'more note')}.", "warning")
    return tables, notes if kept == len(notes) else [*notes[:kept], more]


def _lines(texts: Sequence[Text | str]) -> int:
    """At most. A text that is longer than a line is broken between its sentences first."""
    lines = 0
    for text in (as_text(each).text for each in texts):
        sentences = text.split(". ") if len(text) > _WIDTH else [text]
        lines += sum(len(wrap(sentence, _WIDTH)) for sentence in sentences)
    return lines


def _short_tables(report: Report, most_rows: int) -> Iterator[Table]:
    explanation = report.explanation
    assert explanation
    if explanation.tables:
        yield _table_costs(explanation, most_rows)
    if (times := _measured_times(report, explanation, min(most_rows, 6))).rows:
        yield times
    if comparisons := explanation.deduplication:
        steps = [comparison for comparison in comparisons if comparison.phase == "step"]
        yield _deduplication(steps or comparisons, min(most_rows, 4), details=False)


def _first_of_each(by_backend: dict[str, list[T]], most_rows: int) -> Iterator[tuple[str, T]]:
    """The backends share the rows. Each one's name stands in its first row only."""
    for backend, items in by_backend.items():
        for number, item in enumerate(items[: max(1, most_rows // len(by_backend))]):
            yield backend if number == 0 else "", item


def _titled(title: str, shown: int, count: int) -> str:
    return f"{title} (the largest {shown} of {count:,})" if shown < count else title


def _without_empty_columns(table: Table) -> Table:
    kept = [n for n in range(len(table.columns)) if any(row[n] for row in table.rows)]
    rows = [[row[n] for n in kept] for row in table.rows]
    return Table(table.title, [table.columns[n] for n in kept], rows, table.notes)


def _table_costs(explanation: Explanation, most_rows: int) -> Table:
    by_backend: dict[str, list[tuple[str, TableTime]]] = {}
    for backend in dict.fromkeys(table.backend for table in explanation.tables):
        own = [table for table in explanation.tables if table.backend == backend]
        by_backend[backend] = list(zip(table_labels(own), own, strict=True))
    rows: list[Cells] = [
        [
            backend,
            name,
            _owners(table.owners),
            f"{table.lookups:,}",
            "" if table.forward_us is None else duration(table.forward_us),
            "" if table.backward_us is None else duration(table.backward_us),
            "" if table.cost_model else f"{table.phase} {duration(table.median_us)}",
            f"{duration(table.low_us)} - {duration(table.high_us)}"
            if table.low_us and table.high_us
            else "",
            f"{table.share:.1%}",
        ]
        for backend, (name, table) in _first_of_each(by_backend, most_rows)
    ]
    columns = [label_column("backend"), label_column("table"), Column("on rank")]
    columns += [Column("lookups", expendable=1), Column("forward"), Column("backward")]
    columns += [Column("timed alone"), Column("range", expendable=2), Column("share")]
    count = max(map(len, by_backend.values()))
    shown = max(1, most_rows // len(by_backend))
    if explanation.cost_models:
        title = _titled("What each whole table adds to the mean step", shown, count)
        notes = [_accuracy(explanation)]
    else:
        title = _titled("Each table in a call of its own", shown, count)
        notes = ["Each time holds a call's fixed cost, so they add up to more than the whole."]
    return _without_empty_columns(Table(title, columns, rows, notes))


def _owners(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks)) if len(ranks) <= _MOST_OWNERS else f"{len(ranks)} ranks"


def _accuracy(explanation: Explanation) -> str:
    """Of a backend's several models, the worst."""
    worst = {own.backend: own for own in sorted(explanation.cost_models, key=lambda own: own.error)}
    errors = [
        f"{model.error:.1%} for {backend} ({len(model.calls)} calls)"
        for backend, model in sorted(worst.items())
    ]
    return (
        "These come from a cost model, and leave out the fixed cost of a call. "
        f"On calls held back from the fit, its median error is {listed(errors)}."
    )


def _measured_times(report: Report, explanation: Explanation, most_rows: int) -> Table:
    """In each backend's fullest phase: of a model's ranks, or else of the workloads."""
    timed = [c for c in report.cases if c.is_timed and c.workload != explanation.twin]
    phases = {case.backend: case.phase for case in timed}
    totals: list[tuple[str, str, str, float, Interval | None]] = [
        (model.backend, model.phase, f"rank {rank.owner}", rank.median_us, rank.interval)
        for model in report.models
        for rank in model.ranks
        if rank.median_us
    ]
    if len({model.model for model in report.models}) > 1:
        totals = []  # which would not say whose rank each is
    calls = [(c.backend, c.phase, c.workload, c.median_us or 0, c.interval) for c in timed]
    labels = {case.backend: marked_backend(case) for case in sorted(timed, key=is_cpu_vbe)}
    by_backend = {}
    for fullest in phases.items():
        own = [row for row in totals if row[:2] == fullest]
        own = own or [row for row in calls if row[:2] == fullest]
        by_backend[labels[fullest[0]]] = sorted(own, key=lambda row: -row[3])
    rows: list[Cells] = [
        [backend, name, phase, duration(median_us), interval_text(interval)]
        for backend, (_, phase, name, median_us, interval) in _first_of_each(by_backend, most_rows)
    ]
    columns = [label_column("backend"), label_column("timed"), label_column("phase")]
    columns += [Column("median"), Column("interval")]
    title = _titled("Measured time", len(rows), sum(map(len, by_backend.values())))
    return Table(title, columns, rows)


def _deduplication(comparisons: list[Deduplication], most_rows: int, *, details: bool) -> Table:
    by_backend: dict[str, list[Deduplication]] = {}
    for comparison in comparisons:
        by_backend.setdefault(comparison.backend, []).append(comparison)
    for own in by_backend.values():
        own.sort(key=lambda comparison: -comparison.vbe_us)
    is_model = len({comparison.workload for comparison in comparisons}) > 1
    rows: list[Cells] = [
        [
            backend,
            comparison.workload if is_model else "",
            comparison.phase,
            f"{significant(comparison.duplication)}x",
            duration(comparison.vbe_us),
            duration(comparison.repeated_us),
            f"{significant(comparison.ratio)}x",
            ratio_interval(comparison.low, comparison.high),
            _break_even(comparison) if details else "",
        ]
        for backend, comparison in _first_of_each(by_backend, most_rows)
    ]
    columns = [label_column("backend"), label_column("call"), label_column("phase")]
    columns += [Column("lookups without VBE", expendable=1), Column("with VBE"), Column("without")]
    columns += [Column("speed-up"), Column("interval"), Column("breaks even at")]
    notes = list(dict.fromkeys(f"The repeats are {own.basis}." for own in comparisons))
    if not details:
        is_assumed = not all(comparison.is_captured for comparison in comparisons)
        notes = ["The input does not say which samples repeat, so they repeat evenly."] * is_assumed
    title = "VBE with its expansion to the full batch, against looking every sample up"
    return _without_empty_columns(
        Table(_titled(title, len(rows), len(comparisons)), columns, rows, notes)
    )


def _break_even(comparison: Deduplication) -> str:
    tie, low, high = (
        comparison.break_even_duplication,
        comparison.break_even_low,
        comparison.break_even_high,
    )
    if tie:
        return f"{significant(tie)}x ({ratio_interval(low, high) if low else 'no interval'})"
    return "never" if comparison.never_pays else ""
