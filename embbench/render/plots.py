"""The plots of an HTML page. A plot shows what a table cannot: a spread, or a course."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any, get_args

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator

from embbench.analysis.compare.comparison import Comparison
from embbench.analysis.history import History, Series
from embbench.analysis.job_findings import notable_features, variation
from embbench.lists import distinct, grouped
from embbench.render.blocks import cut_note, printable
from embbench.render.views.comparison import lines_of, said_as
from embbench.render.views.history import named_series, point_label
from embbench.render.views.results_table import in_order, unswept_name
from embbench.report.records import Case, Report
from embbench.report.stored_params import StoredParams
from embbench.units import duration, times
from embbench.workload.steps import StepSizes
from embbench.workload.summary import Measure, Params

_BLUE, _RED, _GREEN, _AMBER, _GREY = "#1f5fa8", "#b3261e", "#12743c", "#c98a00", "#8a93a3"
_COLOURS = {"slower": _RED, "faster": _GREEN, "unchanged": _BLUE, "inconclusive": _AMBER}
_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, in the reader's own fonts
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(ls=["-", "--", ":"]) * matplotlib.rcParamsDefault["axes.prop_cycle"],
    "grid.color": "#e3e6eb",
    "legend.frameon": False,
}
_WIDTH = 10
_LABEL_WIDTH = 60
_MOST_PLOTS, _MOST_DOTS, _MOST_POINTS = 40, 40, 300
_MOST_FEATURES, _MOST_NAMED = 6, 40
_MORE_VARIED = 1.25  # lookups vary with the batch size, and a little more for their bags' sizes


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str
    caption: str


def plots_of(result: object) -> list[Plot]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plots = list(islice(_plots(result), _MOST_PLOTS + 1))
    if plots[_MOST_PLOTS:]:
        plots[-1] = Plot("Further plots are left out", "", "")
    return plots


def _plots(result: object) -> Iterable[Plot]:
    match result:
        case Report():
            return _of_a_report(result)
        case Comparison():
            return _ratios(result)
        case History():
            return starmap(_trend, named_series(result))
        case (StoredParams() as stored, Mapping() as jobs):
            return _of_params(stored, jobs)
    return ()


def _chart(height: float) -> Axes:
    axes = Figure(figsize=(_WIDTH, height)).add_subplot()
    axes.grid()
    return axes


def _labels(texts: Iterable[str]) -> list[str]:
    return [textwrap.fill(printable(text), _LABEL_WIDTH) for text in texts]


def _row_chart(names: list[str]) -> Axes:
    """A row for each name, over a logarithmic axis."""
    labels = _labels(names)
    lines = max(len(label.splitlines()) for label in labels)
    axes = _chart(1 + 0.18 * (1 + lines) * len(names))
    axes.set_yticks(range(len(names)), labels)
    axes.set(xscale="log", ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=12))
    axes.minorticks_off()
    axes.tick_params(labeltop=len(names) > _MOST_NAMED)
    return axes


def _curve(
    axes: Axes, points: Sequence[tuple[float | None, ...]], label: str | None = None
) -> None:
    """Each point is a position, a value, and the two ends of its band. None leaves a gap."""
    positions, values, lows, highs = np.array(points, float).T
    (line,) = axes.plot(positions, values, marker=".", markersize=4, linewidth=1, label=label)
    axes.fill_between(positions, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)


def _finished(title: str, axes: Axes, caption: str) -> Plot:
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper")
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    document = text.getvalue()
    # The XML prologue has no place inside a page.
    return Plot(title, document[document.index("<svg") :], caption)


def _of_a_report(report: Report) -> Iterator[Plot]:
    cases = [case for case in in_order(report) if case.is_timed]
    swept = [case for case in cases if report.workloads[case.workload].swept.keys() - {"owner"}]
    by_sweep = grouped(swept, lambda case: f"{unswept_name(report, case.workload)}, {case.phase}")
    for name, sweep in by_sweep.items():
        yield _sweep(report, name, sweep)
    if cases:
        yield _samples(cases)


def _sweep(report: Report, name: str, cases: list[Case]) -> Plot:
    """A curve over the last swept field, for each backend and value of the other fields."""
    *fields, last = report.workloads[cases[0].workload].swept
    values = distinct(report.workloads[case.workload].swept[last] for case in cases)
    curves: dict[str, list[Any]] = {}
    for case in cases:
        swept, band = report.workloads[case.workload].swept, case.interval
        label = ", ".join([case.backend, *(f"{field}={swept[field]}" for field in fields)])
        ends = (band.low_us, band.high_us) if band else (None, None)
        curves.setdefault(label, []).append((values.index(swept[last]), case.median_us, *ends))
    axes = _chart(3 + 0.2 * len(curves))
    for label, points in zip(_labels(curves), curves.values(), strict=True):
        _curve(axes, points, label)
    _finish_times(axes, values)
    return _finished(f"Sweep of {name} over {last}", axes, "The band is the median's interval.")


def _finish_times(axes: Axes, names: Sequence[str]) -> None:
    """Of curves of times over named positions."""
    ticks = range(0, len(names), 1 + len(names) // 9)
    axes.set_xticks(ticks, _labels(names[:: ticks.step]))
    axes.set_ylim(0)
    axes.yaxis.set_major_formatter(lambda value, _: duration(value))


def _samples(cases: Sequence[Case]) -> Plot:
    axes, dots = _row_chart([case.id for case in cases]), []
    for row, case in enumerate(cases):
        for process, samples in enumerate(case.samples_us):
            height = row + 0.7 * ((process + 0.5) / len(case.samples_us) - 0.5)
            shown = np.quantile(samples, np.linspace(0, 1, min(len(samples), _MOST_DOTS)))
            dots += [(time, height) for time in shown]
    axes.plot(*np.transpose(dots), ".", markersize=3, alpha=0.4)
    axes.xaxis.set_major_formatter(lambda value, _: duration(value))
    caption = f"Each process has a line of dots: its samples, or {_MOST_DOTS} that span them."
    return _finished("Each process's samples", axes, caption)


def _ratios(comparison: Comparison) -> Iterator[Plot]:
    if not (lines := [line for line in lines_of(comparison) if line.ratio]):
        return
    axes = _row_chart([line.id for line in lines])
    figures = [(line.ratio, line.low, line.high, line.tolerance) for line in lines]
    ratios, lows, highs, tolerances = np.array(figures, float).T
    axes.barh(range(len(lines)), tolerances, 1, 1, color="#dde3ea", label="tolerance")
    for verdict, rows in grouped(range(len(lines)), lambda row: lines[row].verdict).items():
        axes.hlines(rows, lows[rows], highs[rows], color=_COLOURS[verdict])
        axes.plot(ratios[rows], rows, "o", color=_COLOURS[verdict], label=said_as(verdict))
    # A wild interval runs off the edge, and does not squash the others.
    axes.set_xlim(min(*ratios, 1) / 1.3, max(*ratios, 1) * 1.3)
    axes.xaxis.set_major_formatter(lambda value, _: times(value))
    caption = "A case is slower when its whole interval lies to the right of the tolerance."
    yield _finished("head/base", axes, caption)


def _trend(name: str, series: Series) -> Plot:
    axes, points = _chart(2.2), series.points
    _curve(axes, [(n, each.median_us, each.low_us, each.high_us) for n, each in enumerate(points)])
    for step in series.steps:
        label = f"{times(step.ratio)} at {point_label(points[step.point])}"
        axes.axvline(step.point, color=_COLOURS[step.verdict], ls="--", label=label)
    _finish_times(axes, list(map(point_label, points)))
    return _finished(name, axes, f"{series.machine}. The band is the range of the processes.")


def _of_params(stored: StoredParams, jobs: Mapping[str, StepSizes]) -> Iterator[Plot]:
    """Of whole models where there are any, and only of what varies."""
    for name, params in (stored.whole_models() or stored.workloads).items():
        if params.is_job and (job := jobs.get(name)):
            yield from _of_a_job(name, params, job)
        yield from _heat_maps(name, params)


def _of_a_job(name: str, params: Params, job: StepSizes) -> Iterator[Plot]:
    """All features together, and then those that vary, each in the measure that varies more."""
    for measure in get_args(Measure):
        yield from _over_the_steps(f"{name}: all features", job, measure, params)
    for number in notable_features(params, _MOST_FEATURES) if params.features > 1 else ():
        feature = params.per_feature[number]
        by_size, by_lookups = variation(feature.batch_size), variation(feature.lookups)
        measure = "lookups" if by_lookups > _MORE_VARIED * by_size else "batch size"
        steps = job.counted() if measure == "lookups" else job
        title = f"{name}: feature {feature.name}"
        yield from _over_the_steps(title, steps.of_features([number]), measure, params)


def _over_the_steps(title: str, job: StepSizes, measure: str, params: Params) -> Iterator[Plot]:
    """If it varies. A long job is drawn in stretches of steps. Their band keeps every spike."""
    counts = job.lookups if measure == "lookups" else job.sizes
    if counts is None or not np.ptp(counts, axis=0).any():
        return
    stretches = np.array_split(np.arange(len(job)), min(len(job), _MOST_POINTS))
    points = [
        (job.numbers[steps].mean(), counts[steps].mean(), counts[steps].min(), counts[steps].max())
        for steps in stretches
    ]
    axes = _chart(2.4)
    _curve(axes, points)
    for (label, step), colour in zip(_steps(params).items(), (_GREY, _RED), strict=False):
        axes.axvline(step, color=colour, ls="--", label=label)
    if counts.max() > 10 * counts.mean():  # or one spike would flatten all else
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="step", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    yield _finished(f"{title}, {measure}", axes, "The mean, and a band from the least to the most.")


def _steps(params: Params) -> dict[str, int]:
    """By label. A call that is seldom made may have no part in its model's typical step."""
    typical = "typical step" if params.frequency == 1 else "described step"
    steps = {typical: params.typical_step, "worst step": params.worst_step}
    return {f"{kind}, {step}": step for kind, step in steps.items() if step is not None}


def _heat_maps(name: str, params: Params) -> Iterator[Plot]:
    """The matrix; or side by side and on one scale, those of the typical step and the worst."""
    shown = notable_features(params, _MOST_NAMED)
    matrices = [each.batch_size_per_feature_per_rank for each in (params, params.worst) if each]
    if not np.ptp(matrices):
        return
    cells = np.ma.masked_equal(np.array(matrices)[:, shown], 0)
    least, most = cells.min() or 1, cells.max() or 1  # the shown features may have no samples
    scale = LogNorm(least, most) if most > 100 * least else Normalize(0, most)
    figure = Figure(figsize=(_WIDTH, 1.6 + 0.18 * len(shown)))
    maps: list[Axes] = list(figure.subplots(1, len(cells), sharey=True, squeeze=False)[0])
    titles = list(_steps(params)) if params.is_job else [""]
    for axes, title, matrix in zip(maps, titles, cells, strict=False):
        image = axes.imshow(matrix, aspect="auto", interpolation="none", cmap="viridis", norm=scale)
        axes.set(title=title, xlabel="source rank")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=maps, label="batch size (white is 0)", format="{x:,.0f}")
    maps[0].set_yticks(range(len(shown)), _labels(params.per_feature[n].name for n in shown))
    caption = cut_note(len(shown), params.features, "features that vary most or are largest")
    yield _finished(f"Batch size by feature and rank: {name}", maps[0], "".join(caption))
