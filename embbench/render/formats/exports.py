"""A report in the formats that benchmark trackers take. Cases without a time are left out."""

from collections.abc import Callable, Iterator
from typing import Any

from embbench.analysis.caveats import folded
from embbench.analysis.models import notes_on
from embbench.notes import sentences
from embbench.report.records import Case, Interval, Report


def _times(report: Report) -> Iterator[tuple[Case, str, float, Interval | None]]:
    """A name, a median and an interval for each clock of each case."""
    for case in report.timed_cases:
        yield case, case.id, case.time_us, case.interval
        if case.device_median_us is not None:
            yield case, f"{case.id} (device)", case.device_median_us, case.device_interval


def notes_left_out(report: Report, output_format: str) -> list[str]:
    """Bencher's formats have no place for a sentence."""
    cases = report.cases if output_format.startswith("bencher") else []
    return folded((case.id, note) for case in cases for note in notes_on(case, report))


def _github_benchmark(report: Report) -> list[dict[str, Any]]:
    """github-action-benchmark's customSmallerIsBetter."""
    entries = []
    for case, name, median_us, interval in _times(report):
        entry = {"name": name, "unit": "us", "value": median_us}
        if interval:
            reach = max(interval.high_us - median_us, median_us - interval.low_us)
            entry["range"] = f"± {reach:.3f}"
        if notes := sentences(notes_on(case, report)):
            entry["extra"] = "\n".join(notes)
        entries.append(entry)
    return entries


def _bencher(report: Report) -> dict[str, Any]:
    """Bencher Metric Format. Its built-in latency measure is in nanoseconds."""
    benchmarks = {}
    for _, name, median_us, interval in _times(report):
        times_us = {"value": median_us}
        if interval:
            times_us |= {"lower_value": interval.low_us, "upper_value": interval.high_us}
        benchmarks[name] = {
            "latency": {key: round(time * 1000, 1) for key, time in times_us.items()}
        }
    return benchmarks


def _bencher_v1(report: Report) -> dict[str, Any]:
    """Version 1 of that format, in which a benchmark has a list of results."""
    return {name: [{"measures": measures}] for name, measures in _bencher(report).items()}


EXPORTS: dict[str, Callable[[Report], object]] = {
    "github-benchmark": _github_benchmark,
    "bencher": _bencher,
    "bencher-v1": _bencher_v1,
}
