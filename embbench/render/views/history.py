"""A history as blocks."""

import math
from collections import Counter
from dataclasses import asdict
from itertools import pairwise, starmap
from statistics import median

from embbench.analysis.history import Drift, History, Point, Series, StepChange
from embbench.lists import first_few, grouped
from embbench.render.blocks import (
    CASE,
    Cells,
    Label,
    Row,
    Text,
    View,
    if_known,
    ratio_interval,
    table_of,
    warnings,
)
from embbench.render.views.comparison import SHOWN_CALLS, VERDICT_TONES
from embbench.render.views.rows import in_one_cell, picked
from embbench.units import counted, duration, size, times

BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 24
_SHOWN_TOTALS = 12  # new inputs every night would give new ones every night
_SHOWN_EVENTS = 12  # of a model
_LEAST_RANGE = math.log(1.25)  # so that a flat series looks flat


def history_view(history: History, *, details: bool = False) -> View:
    """A model gets one screen, unless `details` asks for everything."""
    is_cut = not details and any(series.label or series.is_total for series in history.series)
    has_machines = len({series.machine for series in history.series}) > 1
    tables, events = [], []
    by_table = grouped(
        named_series(history), lambda named: (named[1].machine, bool(named[1].label))
    )
    for (machine, are_calls), group in by_table.items():
        where = f" on {machine}" if has_machines else ""
        most = (SHOWN_CALLS if are_calls else _SHOWN_TOTALS) if is_cut else None
        title = f"Calls{where}" if are_calls else machine
        tables.append(table_of(title, starmap(_row, group), most=most))
        events += [line for name, series in group[:most] for line in _events(name + where, series)]
    if is_cut and events[_SHOWN_EVENTS:]:
        events[_SHOWN_EVENTS:] = [Text("--details has the other changes.")]
    changes = dict.fromkeys(
        f"Changed on {point.created[:10]}, at {point_label(point)}: {'; '.join(point.changed)}"
        for series in history.series
        for point in series.points
        if point.changed
    )
    return View(
        tables,
        [*events, *map(Text, changes)],
        warnings(history.warnings),
        verdict=[Text(history.conclusion, "strong")],
        title=f"History of {counted(history.reports, 'report')}",
    )


def _weight(series: Series) -> tuple[object, ...]:
    """A model's totals lead. Then come the newest, the failed, the changed and the longest."""
    last = series.points[-1]
    call_us = last.median_us or 0 if series.label else 0
    return series.is_total, last.created, not last.median_us, bool(series.verdicts), call_us


def named_series(history: History) -> list[tuple[str, Series]]:
    """The weightiest first. A case whose inputs changed has several, named by them."""
    counts = Counter((series.machine, series.id, series.metric) for series in history.series)
    named = []
    for series in sorted(history.series, key=_weight, reverse=True):
        name = series.label or series.id
        if series.metric != "call":
            name += f" ({series.metric})"
        if counts[series.machine, series.id, series.metric] > 1:
            name += f" (inputs {series.inputs[:6]}, from {point_label(series.points[0])})"
        named.append((name, series))
    return named


def point_label(point: Point) -> str:
    if not point.commit:
        return point.created[:19]
    return f"{point.commit[:8]}+dirty" if point.dirty else point.commit[:8]


def _row(name: str, series: Series) -> Cells:
    first, last = series.points[0], series.points[-1]
    return {
        CASE: name,
        "points": len(series.points),
        "first": if_known(duration, first.median_us) or "failed",
        "last": if_known(duration, last.median_us) or "failed",
        "table memory": if_known(size, last.table_bytes),
        Label("trend"): sparkline([point.median_us for point in series.points]),
    }


def _events(name: str, series: Series) -> list[Text]:
    lines = [
        Text(
            f"{name}: {step.verdict} at {point_label(series.points[step.point])}, {_size(step)}",
            VERDICT_TONES[step.verdict],
        )
        for step in series.steps
    ]
    for drift in series.drift:
        first, last = (point_label(series.points[n]) for n in (drift.first_point, drift.last_point))
        text = f"{name}: drifted {drift.verdict} from {first} to {last}, {_size(drift)}"
        lines.append(Text(text, VERDICT_TONES[drift.verdict]))
    if failed := [point_label(point) for point in series.points if point.median_us is None]:
        lines.append(Text(f"{name}: failed at {first_few(failed)}", "bad"))
    return lines


def _size(event: StepChange | Drift) -> str:
    said = f"to {times(event.ratio)} its time ({ratio_interval(event.low, event.high)})"
    if event.also_changed:
        said += f", when this changed: {'; '.join(event.also_changed)}"
    return said


def sparkline(times: list[float | None]) -> str:
    width = min(len(times), _SPARKLINE_WIDTH)
    edges = pairwise(len(times) * number // width for number in range(width + 1))
    bins = [[time for time in times[start:stop] if time] for start, stop in edges]
    levels = [math.log(median(times_in_bin)) if times_in_bin else None for times_in_bin in bins]
    known = [level for level in levels if level is not None] or [0]
    span = max(max(known) - min(known), _LEAST_RANGE)
    return "".join(
        "x" if level is None else BARS[round((level - min(known)) / span * (len(BARS) - 1))]
        for level in levels
    )


def history_rows(history: History) -> list[Row]:
    rows = []
    for series in history.series:
        steps = {step.point: step.verdict for step in series.steps}
        names = picked(series, ("id", "machine", "inputs", "metric"))
        notes = {"warnings": in_one_cell(series.caveats), "notes": in_one_cell(history.caveats)}
        rows += [
            names
            | asdict(point)
            | {"changed": "; ".join(point.changed), "step": steps.get(number)}
            | notes
            for number, point in enumerate(series.points)
        ]
    return rows
