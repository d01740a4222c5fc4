"""Each case across commits, and the commits where it stepped."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import median

import numpy as np

from embbench.analysis.differences import machine, method_warnings, work
from embbench.analysis.estimates import Estimate, Run, unpaired
from embbench.analysis.metrics import Metric, by_metric, check_available, metrics_to_judge
from embbench.analysis.sequential import error_rate_of_each
from embbench.analysis.summary import without_copies
from embbench.analysis.verdicts import JudgeOptions, Verdict, judge
from embbench.report.records import Case, Report

_Found = tuple[Report, Case]
_WINDOW = 8  # commits on either side that a step is judged on


@dataclass(frozen=True)
class Point:
    commit: str | None
    dirty: bool
    created: str
    median_us: float | None  # None where the case failed
    processes: int


@dataclass(frozen=True)
class Step:
    point: int  # the first one at the new level
    commit: str | None
    verdict: Verdict
    ratio: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Series:
    id: str
    machine: str
    inputs: str
    points: list[Point]
    steps: list[Step]
    metric: Metric = "call"


@dataclass(frozen=True)
class History:
    reports: int
    series: list[Series]
    warnings: list[str]


@dataclass(frozen=True)
class _SeriesKey:
    """A series never mixes machines, inputs or kinds of time."""

    id: str
    machine: str
    work: tuple[str, ...]  # the inputs' digest comes first
    metric: Metric


def build_history(reports: Sequence[Report], judging: JudgeOptions) -> History:
    """Reports of one clean commit are pooled."""
    check_available([case for report in reports for case in report.cases], judging.metric)
    found: dict[_SeriesKey, list[_Found]] = defaultdict(list)
    for report in sorted(without_copies(reports), key=lambda report: report.created):
        where = _machine_label(report)
        for case in report.cases:
            if case.status == "unsupported" or case.simulated:
                continue
            same_work = tuple(work(report.workloads[case.workload]).values())
            for metric in metrics_to_judge([case], judging.metric):
                key = _SeriesKey(case.id, where, same_work, metric)
                found[key].append((report, by_metric(case, metric)))
    grouped = {key: _by_commit(cases) for key, cases in found.items()}
    if grouped:
        judging.tolerances.check_all_match(list(dict.fromkeys(key.id for key in grouped)))
    # Either of two tests could claim a step at any boundary between two commits.
    error_rate = error_rate_of_each(sum(2 * (len(points) - 1) for points in grouped.values()))
    series = [
        _series(key, points, judging.tolerances.of(key.id), error_rate)
        for key, points in grouped.items()
    ]
    warnings = method_warnings(reports)
    if incomplete := sum(not report.complete for report in reports):
        warnings.append(f"{incomplete:,} of the reports are incomplete.")
    return History(len(reports), series, warnings)


def _machine_label(report: Report) -> str:
    """With all else that makes two reports of one commit unlike."""
    template = "{device} on {processor}, threads {threads}, {cache mode} cache, {launch}"
    parts = [template.format_map(machine(report))]
    if report.sharding:
        parts.append(f"plan {report.sharding.plan}")
    if pairing := report.pairing:
        is_other_python = pairing.label.startswith("python:")
        parts.append(f"in turns {pairing.label}" if is_other_python else "in turns")
    if report.method > 1:
        parts.append(f"method {report.method}")
    return ", ".join(parts)


def _by_commit(found: Sequence[_Found]) -> list[list[_Found]]:
    """In order of ancestry where every report knows it, else of commit date.

    Reports with no commit come last.
    """
    has_depth = all(git.depth is not None for report, _ in found if (git := report.environment.git))

    def position(one: _Found) -> tuple[bool, int | None, int, bool]:
        git = one[0].environment.git
        return (
            (False, git.depth if has_depth else 0, git.committed_at, git.dirty)
            if git
            else (True, 0, 0, False)
        )

    points = defaultdict(list)
    for report, case in sorted(found, key=position):
        git = report.environment.git
        points[git.commit if git and not git.dirty else report.created].append((report, case))
    return list(points.values())


def _series(
    key: _SeriesKey, found: list[list[_Found]], tolerance: float, error_rate: float
) -> Series:
    runs = [[Run.of(case) for _, case in pooled if case.status == "ok"] for pooled in found]
    points = [_point(pooled[0][0], measured) for pooled, measured in zip(found, runs, strict=True)]
    timed = [number for number, measured in enumerate(runs) if measured]
    splits = dict(_steps([runs[number] for number in timed], tolerance, error_rate))
    steps = [
        Step(
            timed[split],
            points[timed[split]].commit,
            judge(change, tolerance),
            change.ratio,
            change.low,
            change.high,
        )
        for split, change in sorted(splits.items())
    ]
    return Series(key.id, key.machine, key.work[0], points, steps, key.metric)


def _point(report: Report, runs: Sequence[Run]) -> Point:
    git, medians = report.environment.git, [time for run in runs for time in run.medians_us]
    median_us = median(medians) if medians else None
    return Point(
        git.commit if git else None,
        bool(git and git.dirty),
        report.created,
        median_us,
        len(medians),
    )


def _steps(
    points: list[list[Run]], tolerance: float, error_rate: float
) -> Iterator[tuple[int, Estimate]]:
    """Split where a step is likeliest, keep the split if `compare` would call it one, and go on in
    both halves.
    """
    levels = np.array([np.mean([run.level() for run in runs]) for runs in points])
    segments = [(0, len(points))]
    while segments:
        start, stop = segments.pop()
        for split, window in _candidates(levels[start:stop]):
            split += start
            before, after = (
                points[max(start, split - window) : split],
                points[split : min(stop, split + window)],
            )
            estimate = unpaired(list(chain(*before)), list(chain(*after)), error_rate)
            if judge(estimate, tolerance) in ("slower", "faster"):
                yield split, estimate
                segments += [(start, split), (split, stop)]
                break


def _candidates(levels: np.ndarray) -> Iterator[tuple[int, int]]:
    """The best split between windows of commits, then the largest jump between neighbours, which
    finds a spike.
    """
    if len(levels) < 2:
        return
    totals, splits = np.concatenate([[0], np.cumsum(levels)]), np.arange(1, len(levels))
    for window in (_WINDOW, 1):
        before, after = np.minimum(splits, window), np.minimum(len(levels) - splits, window)
        change = (totals[splits + after] - totals[splits]) / after - (
            totals[splits] - totals[splits - before]
        ) / before
        yield int(splits[np.argmax(np.abs(change) / np.sqrt(1 / before + 1 / after))]), window
