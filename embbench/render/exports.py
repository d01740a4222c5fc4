"""A report in the formats that benchmark trackers take. Cases without a time are left out."""

from collections.abc import Callable
from typing import Any

from embbench.report.records import Report


def _github_benchmark(report: Report) -> list[dict[str, Any]]:
    """github-action-benchmark's customSmallerIsBetter."""
    entries = []
    for case in report.cases:
        if case.median_us is not None and not case.simulated:
            entry = {"name": case.id, "unit": "us", "value": case.median_us}
            if case.interval:
                reach = max(
                    case.interval.high_us - case.median_us, case.median_us - case.interval.low_us
                )
                entry["range"] = f"± {reach:.3f}"
            entries.append(entry)
    return entries


def _bencher(report: Report) -> dict[str, Any]:
    """Bencher Metric Format. Its built-in latency measure is in nanoseconds."""
    benchmarks = {}
    for case in report.cases:
        if case.median_us is not None and not case.simulated:
            times_us = {"value": case.median_us}
            if case.interval:
                times_us |= {
                    "lower_value": case.interval.low_us,
                    "upper_value": case.interval.high_us,
                }
            benchmarks[case.id] = {
                "latency": {name: round(time * 1000, 1) for name, time in times_us.items()}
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
