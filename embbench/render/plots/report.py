"""The plots of one report."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from embbench.analysis.findings import table_labels
from embbench.analysis.stragglers import typical_times
from embbench.render.plots import plotting
from embbench.render.plots.params import heat_maps
from embbench.render.plots.plotting import (
    AMBER,
    BLUE,
    GREEN,
    GREY,
    RED,
    Plot,
    finished,
    labels,
    pages,
    row_chart,
)
from embbench.render.views.explain_details import timed_cases
from embbench.render.views.sweeps import pivot, sweeps_of
from embbench.report.explanation import PARTS, Limits, Profile, TableTime
from embbench.report.records import Case, Report

_PART_COLOURS = dict(zip(PARTS, (BLUE, RED, "#8a5fb0", AMBER, GREEN, "#c9ced6", GREY), strict=True))
_MOST_HEAT_MAPS = 6
_MOST_DOTS = 40
_MOST_CURVES = 8
_MOST_TICKS = 16
_MOST_TABLES = 20


def plots(report: Report) -> Iterator[Plot]:
    cases = timed_cases(report)
    for name, swept in sweeps_of(report).items():
        yield from _sweep(report, name, swept)
    tables = report.explanation.tables if report.explanation else []
    for backend in dict.fromkeys(table.backend for table in tables if table.cost_model):
        yield _table_costs([table for table in tables if table.backend == backend])
    for title, page in pages("Each process's samples", cases, 25):
        yield _samples(title, page)
    for case in cases:
        if case.ranks:
            yield _ranks(case)
    if report.explanation and report.explanation.profiles:
        yield _breakdown(report.explanation.profiles)
    if report.limits and cases:
        yield _bandwidth(cases, report.limits)
    drawn: list[list[list[int]]] = []
    for name, record in report.workloads.items():
        matrix = record.params.batch_size_per_feature_per_rank
        if len(drawn) < _MOST_HEAT_MAPS and matrix not in drawn:
            drawn.append(matrix)
            yield heat_maps(name, record.params)


def _samples(title: str, cases: Sequence[Case]) -> Plot:
    axes = row_chart([case.id for case in cases], row_height=0.42)
    dots, medians = [], []
    for row, case in enumerate(cases):
        for process, samples in enumerate(case.samples_us):
            height = row + 0.7 * ((process + 0.5) / len(case.samples_us) - 0.5)
            dots += [
                (time, height)
                for time in np.quantile(samples, np.linspace(0, 1, min(len(samples), _MOST_DOTS)))
            ]
            medians.append((np.median(samples), height))
    axes.plot(*np.transpose(dots), ".", markersize=3, color=BLUE, alpha=0.35, label="samples")
    axes.plot(*np.transpose(medians), "|", markersize=5, color=RED, label="a process's median")
    axes.set_xscale("log")
    plotting.log_ticks(axes.xaxis)
    plotting.legend_above(axes)
    return finished(
        title,
        axes,
        f"Each process has a line of dots: its samples, or {_MOST_DOTS} that span them evenly.",
    )


def _table_costs(tables: Sequence[TableTime]) -> Plot:
    shown = tables[:_MOST_TABLES]
    axes, rows = row_chart(table_labels(tables)[: len(shown)], row_height=0.3), range(len(shown))
    forward_ms = [(table.forward_us or 0) / 1000 for table in shown]
    axes.barh(rows, forward_ms, color=BLUE, label="forward")
    if any(backward_ms := [(table.backward_us or 0) / 1000 for table in shown]):
        axes.barh(rows, backward_ms, left=forward_ms, color=AMBER, label="backward")
    axes.set_xlabel("ms in the mean step, by the cost model")
    plotting.legend_above(axes)
    return finished(f"The costliest tables on {tables[0].backend}", axes)


def _breakdown(profiles: dict[str, Profile]) -> Plot:
    axes, left = row_chart(list(profiles), row_height=0.36), np.zeros(len(profiles))
    for part, colour in _PART_COLOURS.items():
        shares = np.array([100 * profile.parts.get(part, 0) for profile in profiles.values()])
        bars = axes.barh(range(len(profiles)), shares, left=left, color=colour, label=part)
        axes.bar_label(
            bars,
            [f"{share:.0f}%" if share >= 5 else "" for share in shares],
            label_type="center",
            color="white",
        )
        left += shares
    axes.set(xlim=(0, 100), xlabel="% of the call, under the profiler")
    plotting.legend_above(axes)
    return finished("Where the time goes", axes)


def _ranks(case: Case) -> Plot:
    axes, times = plotting.chart(2.6), typical_times(case)
    below = np.zeros(len(times))
    for stage, colour in (("lookup", BLUE), ("exchange", AMBER), ("waiting", "#c9ced6")):
        heights = np.array([getattr(time, f"{stage}_us") for time in times]) / 1000
        axes.bar(range(len(times)), heights, bottom=below, color=colour, label=stage)
        below += heights
    axes.set(xlabel="rank", ylabel="ms")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    plotting.legend_above(axes)
    return finished(f"Time by rank: {case.id}", axes)


def _bandwidth(cases: Sequence[Case], limits: Limits) -> Plot:
    axes, rows = row_chart([case.id for case in cases], row_height=0.36), np.arange(len(cases))
    axes.barh(
        rows - 0.2, [case.gb_per_s or 0 for case in cases], 0.4, color=BLUE, label="all bytes"
    )
    axes.barh(
        rows + 0.2,
        [case.unique_gb_per_s or 0 for case in cases],
        0.4,
        color="#9cbfe6",
        label="each row once",
    )
    axes.axvline(limits.stream_gb_per_s, color=RED, label="streaming limit")
    axes.axvline(limits.random_row_gb_per_s, color=AMBER, linestyle="--", label="random-row limit")
    axes.set_xlabel("GB/s")
    plotting.legend_above(axes)
    return finished(
        "Bandwidth against this machine's limits",
        axes,
        "A bar beyond a limit is served by the cache.",
    )


def _sweep(report: Report, name: str, cases: list[Case]) -> Iterator[Plot]:
    fields, lines = pivot(report, cases)
    values = list(dict.fromkeys(value for line in lines.values() for value in line))
    curves = {}
    for (*others, backend, phase), by_value in lines.items():
        settings = [f"{field}={value}" for field, value in zip(fields, others, strict=False)]
        timed = {
            values.index(value): case
            for value, case in by_value.items()
            if case.median_us and not case.simulated
        }
        if timed:
            curves[", ".join([*settings, backend, phase])] = timed
    heading = f"Sweep of {name} over {fields[-1]}"
    for title, page in pages(heading, list(curves.items()), _MOST_CURVES):
        axes = plotting.chart(4)
        for text, (_, curve) in zip(labels([text for text, _ in page]), page, strict=True):
            _draw_curve(axes, text, curve)
        step = math.ceil(len(values) / _MOST_TICKS)
        axes.set_xticks(range(0, len(values), step), labels(values[::step]))
        axes.set(xlabel=fields[-1], yscale="log")
        axes.grid()
        plotting.log_ticks(axes.yaxis)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        yield finished(title, axes, "Median time, with its interval as a band.")


def _draw_curve(axes: Axes, text: str, curve: dict[int, Case]) -> None:
    medians = [case.median_us or 0 for case in curve.values()]
    (line,) = axes.plot(list(curve), medians, ".-", label=text)
    bands = [
        (position, case.interval.low_us, case.interval.high_us)
        for position, case in curve.items()
        if case.interval
    ]
    if bands:
        positions, lows, highs = np.transpose(bands)
        axes.fill_between(positions, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
