"""A history as blocks."""

import math
from collections import Counter
from dataclasses import asdict
from itertools import pairwise
from statistics import median

from embbench.analysis.history import History, Point, Series
from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.comparison_view import VERDICT_TONES
from embbench.render.spreadsheet import Row
from embbench.units import duration

BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 24
_LEAST_RANGE = math.log(1.25)  # so that a flat series looks flat


def history_view(history: History) -> list[Block]:
    blocks: list[Block] = []
    columns = [label_column("case"), Column("commits", expendable=2), Column("first", expendable=1)]
    columns += [Column("last"), label_column("trend"), Column("steps")]
    named = named_series(history)
    for machine in dict.fromkeys(series.machine for series in history.series):
        here = [(name, series) for name, series in named if series.machine == machine]
        blocks.append(Table(machine, columns, [_row(*one) for one in here]))
        blocks += [line for one in here for line in _events(*one)]
    return blocks + [Text(warning, "warning") for warning in history.warnings]


def named_series(history: History) -> list[tuple[str, Series]]:
    """A case whose inputs changed has several series, which its id alone does not tell apart."""
    counts = Counter((series.machine, series.id) for series in history.series)
    return [
        (
            one.id
            + f" (inputs {one.inputs[:6]}, from {point_label(one.points[0])})"
            * (counts[one.machine, one.id] > 1),
            one,
        )
        for one in history.series
    ]


def point_label(point: Point) -> str:
    return point.commit[:8] + "+dirty" * point.dirty if point.commit else point.created[:19]


def _row(name: str, series: Series) -> list[str | Text]:
    ends = [series.points[0].median_us, series.points[-1].median_us]
    return [
        name,
        f"{len(series.points):,}",
        *("failed" if time is None else duration(time) for time in ends),
        sparkline([point.median_us for point in series.points]),
        str(len(series.steps)),
    ]


def _events(name: str, series: Series) -> list[Text]:
    lines = [
        Text(
            f"{name}: {step.verdict} at {point_label(series.points[step.point])}, "
            f"{step.ratio:.2f}x ({step.low:.2f} - {step.high:.2f})",
            VERDICT_TONES[step.verdict],
        )
        for step in series.steps
    ]
    if failed := [point_label(point) for point in series.points if point.median_us is None]:
        lines.append(
            Text(f"{name}: failed at {', '.join(failed[:5])}{', ...' * (len(failed) > 5)}", "bad")
        )
    return lines


def sparkline(times: list[float | None]) -> str:
    width = min(len(times), _SPARKLINE_WIDTH)
    edges = pairwise(len(times) * number // width for number in range(width + 1))
    bins = [[time for time in times[start:stop] if time] for start, stop in edges]
    levels = [math.log(median(found)) if found else None for found in bins]
    known = [level for level in levels if level is not None] or [0]
    span = max(max(known) - min(known), _LEAST_RANGE)
    return "".join(
        "x" if one is None else BARS[round((one - min(known)) / span * (len(BARS) - 1))]
        for one in levels
    )


def history_rows(history: History) -> list[Row]:
    rows = []
    for series in history.series:
        steps = {step.point: step.verdict for step in series.steps}
        names = {"id": series.id, "machine": series.machine, "inputs": series.inputs}
        rows += [
            names | asdict(point) | {"step": steps.get(number)}
            for number, point in enumerate(series.points)
        ]
    return rows
