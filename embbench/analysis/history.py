"""Each case across the commits of one line: where it stepped, and whether it drifted."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import merge
from itertools import accumulate, chain, groupby, pairwise
from operator import attrgetter
from statistics import median

import numpy as np

from embbench.analysis.caveats import folded, likeness, named
from embbench.analysis.compare.comparison import could_hide, slowdown
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sides import differing, machine, method_notes, software, work
from embbench.analysis.estimates import (
    Estimate,
    Run,
    Verdict,
    error_rate_of_each,
    finite_exp,
    judge,
    mean_level,
    shared_probes,
    squares,
    unpaired,
)
from embbench.analysis.models import Total, calls_in, labels, notes_on, table_bytes
from embbench.analysis.summary import without_copies
from embbench.analysis.times import (
    Metric,
    by_metric,
    check_available,
    metrics_to_judge,
    process_medians,
)
from embbench.formats import HISTORY_FORMAT
from embbench.lists import first_few, grouped
from embbench.notes import ComparisonNote, Note, sentences
from embbench.report.records import Case, Git, Report
from embbench.system.privacy import HIDDEN
from embbench.units import counted
from embbench.workload.draws import Floats

_Measured = tuple[Report, Case]
_Line = dict[str, None]  # commits, newest first

_WINDOW = 8  # commits on either side that a change is judged on
_FEWEST_FOR_DRIFT = 4
TESTS_PER_BOUNDARY = 3  # a step between windows, a spike, and drift
# A change this many half-widths beyond the tolerance is found about four times in five.
_LIKELY_FOUND = 1.3


@dataclass(frozen=True)
class Point:
    commit: str | None
    dirty: bool
    created: str
    median_us: float | None  # None where the case failed
    processes: int
    low_us: float | None  # the range of its processes' medians
    high_us: float | None
    changed: list[str]  # libraries and switches, since the last point
    table_bytes: int | None  # of a model: its fullest rank's


@dataclass(frozen=True)
class StepChange:
    point: int  # the first one at the new level
    commit: str | None
    verdict: Verdict
    ratio: float
    low: float | None
    high: float | None
    also_changed: list[str]  # libraries and switches


@dataclass(frozen=True)
class Drift:
    """A change from one point to a later one, with no step between them."""

    first_point: int
    last_point: int
    verdict: Verdict
    ratio: float
    low: float | None
    high: float | None
    also_changed: list[str]


@dataclass(frozen=True)
class Series:
    id: str
    workload: str
    machine: str
    inputs: str
    points: list[Point]
    steps: list[StepChange]
    metric: Metric
    drift: list[Drift]
    # The smallest lasting slowdown that would probably show: midway, and at the last commit.
    visible_ratio: float | None
    visible_ratio_at_end: float | None
    caveats: list[Note]
    is_total: bool  # a model's slowest rank
    label: str | None  # of a model's call: what a table calls it

    @property
    def verdicts(self) -> set[str]:
        return {change.verdict for change in self.steps + self.drift}


@dataclass(frozen=True)
class History:
    format: str = field(default=HISTORY_FORMAT, kw_only=True)
    reports: int
    series: list[Series]
    warnings: list[str]
    conclusion: str
    caveats: list[Note]


@dataclass(frozen=True)
class _SeriesKey:
    """A series never mixes machines, inputs or kinds of time."""

    id: str
    workload: str
    machine: str
    work: tuple[str, ...]  # the inputs' digest comes first
    metric: Metric


@dataclass(frozen=True)
class Ancestry:
    """What the repository around the current folder knows. Lines are newest first."""

    head_line: Sequence[str] = ()
    other_lines: Sequence[Sequence[str]] = ()


def build_history(reports: Sequence[Report], judging: JudgeOptions, ancestry: Ancestry) -> History:
    """Reports of one clean commit are pooled, until a library or a switch changes."""
    check_available([case for report in reports for case in report.cases], judging.metric)
    on_line, on_branches = _along_the_main_line(without_copies(reports), ancestry)
    by_point = {
        key: [list(pooled) for _, pooled in groupby(measurements, _code)]
        for key, measurements in _by_series(on_line, judging.metric).items()
    }
    if by_point:
        judging.tolerances.check_all_match([key.id for key in by_point])
    boundaries = sum(len(points) - 1 for points in by_point.values())
    error_rate = error_rate_of_each(TESTS_PER_BOUNDARY * boundaries)
    label_of = labels(reports)
    series = [
        _series(key, points, judging.tolerances.of(key.id), error_rate, label_of.get(key.id))
        for key, points in by_point.items()
    ]
    series.sort(key=lambda each: not each.is_total)
    caveats = method_notes(reports)
    if on_branches:
        names, count = first_few(on_branches), counted(len(on_branches), "commit")
        caveats.append(ComparisonNote.OTHER_BRANCHES.note(commits=count, names=names))
    if incomplete := sum(not report.complete for report in reports):
        caveats.append(ComparisonNote.INCOMPLETE_REPORTS.note(count=incomplete))
    of_series = folded((each.id, note) for each in series for note in each.caveats)
    warnings = sentences(caveats) + of_series
    return History(len(reports), series, warnings, _conclusion(series), caveats)


def _along_the_main_line(
    reports: list[Report], ancestry: Ancestry
) -> tuple[list[Report], list[str]]:
    """The reports in the order of one line of first parents, and the commits that are known to have
    branched off. Uncommitted work follows its commit, and reports with no commit come last.
    """
    measured = {Git.shortened(git.commit): git for report in reports if (git := report.git)}
    lines = [(name, *git.first_parents) for name, git in measured.items()]
    parent_of = {
        child: parent
        for line in (*lines, ancestry.head_line, *ancestry.other_lines)
        for child, parent in pairwise(line)
    }
    line = _longest_line(measured, parent_of, ancestry.head_line)
    off_line = [
        name
        for name in measured
        if name not in line and not line.keys().isdisjoint(_line_from(name, parent_of))
    ]
    commits = [measured[name] for name in reversed(line) if name in measured]
    if len(commits) + len(off_line) < len(measured):  # no parents lead to the others
        commits = _by_depth_and_date(
            [git for name, git in measured.items() if name not in off_line]
        )
    in_time = sorted(reports, key=lambda report: (report.is_dirty, report.created))
    by_commit = grouped(in_time, lambda report: report.commit)
    ordered = [report for git in commits for report in by_commit[git.commit]]
    return ordered + by_commit.get(None, []), [name[:8] for name in off_line]


def _line_from(commit: str, parent_of: dict[str, str]) -> _Line:
    line = {commit: None}
    while commit in parent_of and (commit := parent_of[commit]) not in line:
        line[commit] = None
    return line


def _longest_line(
    measured: dict[str, Git], parent_of: dict[str, str], head_line: Sequence[str]
) -> _Line:
    """Through the checkout's newest measured commit, and through as many others as can be."""
    anchor = next((name for name in head_line if name in measured), None)
    tips = measured.keys() - set(parent_of.values()) or measured.keys()
    tips |= {anchor} if anchor else set()

    def merit(tip: str) -> tuple[bool, int, int]:
        line = _line_from(tip, parent_of)
        return anchor in line, len(measured.keys() & line), measured[tip].committed_at

    return _line_from(max(sorted(tips), key=merit, default=""), parent_of)


def _by_depth_and_date(commits: list[Git]) -> list[Git]:
    """A shallow clone's commit has no depth. It alone is placed by its date."""
    by_date = sorted(commits, key=attrgetter("committed_at"))
    deep = sorted((git for git in by_date if git.depth is not None), key=attrgetter("depth"))
    shallow = (git for git in by_date if git.depth is None)
    return list(merge(deep, shallow, key=attrgetter("committed_at")))


def _by_series(reports: Sequence[Report], wanted_metric: str) -> dict[_SeriesKey, list[_Measured]]:
    by_series: dict[_SeriesKey, list[_Measured]] = defaultdict(list)
    names_method = len({report.method for report in reports}) > 1
    for report in reports:
        where = _machine_label(report, names_method)
        for case in report.cases:
            if case.status == "unsupported" or case.simulated:
                continue
            metrics = metrics_to_judge([case], wanted_metric)
            if case.status == "failed" and wanted_metric != "call" and report.gpu:
                metrics.append("device")  # it has no times, and is a point in both series
            works = [
                tuple(work(report.workloads[call.workload]).values()) for call in calls_in(case)
            ]
            if isinstance(case, Total):
                works = [(hashlib.sha256(repr(sorted(works)).encode()).hexdigest()[:16],)]
            for metric in metrics:
                key = _SeriesKey(case.id, case.workload, where, works[0], metric)
                by_series[key].append((report, by_metric(case, metric)))
    # A case that never had a device time gets no series of them for its failures alone.
    return {
        key: measurements
        for key, measurements in by_series.items()
        if key.metric == "call"
        or wanted_metric == "device"
        or any(case.is_timed for _, case in measurements)
    }


def _machine_label(report: Report, names_method: bool) -> str:
    """Names the machine, and all else that keeps two reports of one commit from being pooled."""
    facts = machine(report)
    parts = [f"{facts['device']} on {facts['processor']}"]
    parts += [counted(report.environment.threads, "thread"), f"{facts['cache mode']} cache"]
    if report.sharding:
        parts.append(f"{facts['launch']} under the plan {report.sharding.plan}")
    if pairing := report.pairing:
        parts.append("measured by `ab`")
        if pairing.kind in ("python", "env"):
            parts[-1] += f" with {pairing.label}"
        if pairing.label.endswith(HIDDEN):  # the other side's label may be the same
            parts[-1] += f" as {pairing.side}"
    if names_method:
        parts.append(f"timed by version {report.method} of embbench's method")
    return ", ".join(parts)


def _code(measured: _Measured) -> object:
    """A point pools reports while this stays the same. Uncommitted work is never the same twice."""
    report, _ = measured
    return software(report) if report.git and not report.is_dirty else id(report)


def _series(
    key: _SeriesKey,
    by_point: list[list[_Measured]],
    tolerance: float,
    error_rate: float,
    label: str | None,
) -> Series:
    ok = [[case for _, case in pooled if case.status == "ok"] for pooled in by_point]
    firsts = [pooled[0][0] for pooled in by_point]
    points = list(map(_point, ok, firsts, [firsts[0], *firsts]))
    timed = [number for number, cases in enumerate(ok) if cases]
    trend = Trend([list(map(Run.of, cases)) for cases in ok if cases], tolerance, error_rate)
    splits = trend.steps()

    steps, drift = [], []
    for at, by in splits.items():
        point, others = timed[at], _also_changed(firsts[timed[at - 1]], firsts[timed[at]])
        steps.append(
            StepChange(point, points[point].commit, judge(by, tolerance), *by.with_ends, others)
        )
    for start, end, by in trend.drift(splits):
        first, last = timed[start], timed[end]
        others = _also_changed(firsts[first], firsts[last])
        drift.append(Drift(first, last, judge(by, tolerance), *by.with_ends, others))
    levelled = trend.without(splits)
    notes = [note for report, case in chain(*by_point) for note in notes_on(case, report)]
    return Series(
        key.id,
        key.workload,
        key.machine,
        key.work[0],
        points,
        steps,
        key.metric,
        drift,
        levelled.smallest_visible(len(timed) // 2),
        levelled.smallest_visible(len(timed) - 1),
        # Of the notes that differ only in their size, the largest stands.
        list({likeness(note): note for note in sorted(notes, key=lambda note: note.size)}.values()),
        isinstance(by_point[0][0][1], Total),
        label,
    )


def _also_changed(before: Report, after: Report) -> list[str]:
    """The libraries and switches that changed with the commit, and so may be the real cause."""
    changes = differing(software(before), software(after))
    return [str(difference) for difference in changes if difference.what != "commit"]


def _point(cases: Sequence[Case], report: Report, earlier: Report) -> Point:
    medians = process_medians(*cases)
    return Point(
        report.commit,
        report.is_dirty,
        report.created,
        median(medians) if medians else None,
        len(medians),
        min(medians, default=None),
        max(medians, default=None),
        _also_changed(earlier, report),
        table_bytes(cases),
    )


def _conclusion(series: Sequence[Series]) -> str:
    """A model's totals come first among the series, and so are the ones that it names."""
    # Of a case whose inputs changed, only the newest series says whether it still fails.
    by_age = sorted(series, key=lambda each: each.points[-1].created)
    newest = {(each.id, each.machine): each.points[-1] for each in by_age}
    failed = [each.id for each in series if not newest[each.id, each.machine].median_us]
    said = [f"{named(failed)} failed at the last point."] if failed else []
    for verdict in ("slower", "faster"):
        if ids := [each.id for each in series if verdict in each.verdicts]:
            said.append(f"{named(ids)} got {verdict}.")
    judged = [each for each in series if each.visible_ratio and each.visible_ratio_at_end]
    totals = [each for each in judged if each.is_total]
    if judged:
        said = said or ["No case was shown to get slower or faster."]
        midway = max(each.visible_ratio or 1 for each in totals or judged)
        at_end = max(each.visible_ratio_at_end or 1 for each in totals or judged)
        later = f", or {slowdown(at_end)} at the last point" if at_end > midway else ""
        said.append(f"{could_hide(midway, of_totals=bool(totals))}{later}.")
    if unjudged := [each.id for each in series if not each.visible_ratio]:
        said.append(
            f"Cannot tell whether {named(unjudged)} changed: that takes two commits on the same "
            "machine and inputs, with two processes each."
        )
    return " ".join(said) or "No case has a time."


@dataclass(frozen=True)
class Trend:
    points: Sequence[Sequence[Run]]  # the runs of each commit, oldest first
    tolerance: float
    error_rate: float

    def steps(self) -> dict[int, Estimate]:
        """By the first point at the new level. Each step splits the series for the next search."""
        if not self.points:
            return {}
        probes = shared_probes(list(chain(*self.points)))
        levels = np.array([mean_level(runs, probes) for runs in self.points])
        by_split, segments = {}, [(0, len(self.points))]
        while segments:
            start, stop = segments.pop()
            for offset, window in _candidates(levels[start:stop]):
                split = start + offset
                first, end = max(start, split - window), min(stop, split + window)
                estimate = self._change(slice(first, split), slice(split, end))
                if self._counts(estimate) and _is_sudden(levels[first:end], split - first):
                    by_split[split] = estimate
                    segments += [(start, split), (split, stop)]
                    break
        return dict(sorted(by_split.items()))

    def drift(self, steps: Iterable[int]) -> Iterator[tuple[int, int, Estimate]]:
        """For each stretch between steps whose ends differ: its first point, and its last."""
        for start, stop in pairwise([0, *steps, len(self.points)]):
            if stop - start < _FEWEST_FOR_DRIFT:
                continue
            window = min(_WINDOW, (stop - start) // 2)
            estimate = self._change(slice(start, start + window), slice(stop - window, stop))
            if self._counts(estimate):
                yield start, stop - 1, estimate

    def without(self, steps: Mapping[int, Estimate]) -> "Trend":
        """The series with these steps levelled out, so that they do not count as noise."""
        shifts = accumulate(
            math.log(steps[point].ratio) if point in steps else 0.0
            for point in range(len(self.points))
        )
        levelled = [
            [replace(run, times=run.times - shift) for run in runs]
            for runs, shift in zip(self.points, shifts, strict=True)
        ]
        return replace(self, points=levelled)

    def smallest_visible(self, split: int) -> float | None:
        """The lasting slowdown at that point, as a ratio, which would probably be found."""
        if not 0 < split < len(self.points):
            return None
        estimate = self._change(
            slice(max(0, split - _WINDOW), split), slice(split, split + _WINDOW)
        )
        if estimate.low is None:
            return None
        return (1 + self.tolerance) * finite_exp(_LIKELY_FOUND * estimate.noise)

    def _change(self, before: slice, after: slice) -> Estimate:
        earlier, later = list(chain(*self.points[before])), list(chain(*self.points[after]))
        return unpaired(earlier, later, self.error_rate)

    def _counts(self, estimate: Estimate) -> bool:
        return judge(estimate, self.tolerance) in ("slower", "faster")


def _candidates(levels: Floats) -> Iterator[tuple[int, int]]:
    """The best split between windows; then the largest jump, which finds a spike."""
    if len(levels) < 2:
        return
    totals = np.concatenate([[0], np.cumsum(levels)])
    splits = np.arange(1, len(levels))
    for window in (_WINDOW, 1):
        before, after = np.minimum(splits, window), np.minimum(len(levels) - splits, window)
        mean_before = (totals[splits] - totals[splits - before]) / before
        mean_after = (totals[splits + after] - totals[splits]) / after
        evidence = np.abs(mean_after - mean_before) / np.sqrt(1 / before + 1 / after)
        yield int(splits[np.argmax(evidence)]), window


def _is_sudden(levels: Floats, split: int) -> bool:
    """Whether a step fits better than a slope does. No one commit is to blame for a slope."""
    if len(levels) <= 2:
        return True
    as_a_step = squares(levels[:split]) + squares(levels[split:])
    positions = np.arange(len(levels))
    slope = np.polynomial.Polynomial.fit(positions, levels, 1)
    return as_a_step <= squares(levels - slope(positions))
