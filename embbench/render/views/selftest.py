"""A self-test as blocks: its benchmark, then a summary to paste into a bug report."""

from dataclasses import replace

from embbench.analysis.caveats import SAMPLING_KINDS
from embbench.render.blocks import Text, Tone, View
from embbench.render.views.report import report_view
from embbench.report.records import SelfTest
from embbench.units import size

_STATUSES: dict[str, tuple[str, Tone]] = {
    "ok": ("ok", "good"),
    "skipped": ("skipped", "plain"),
    "failed": ("FAILED", "bad"),
}


def selftest_view(result: SelfTest, *, details: bool = False) -> View:
    verdict = Text(f"Passed on {result.device}.", "good")
    if not result.passed:
        verdict = Text(f"FAILED on {result.device}.", "bad")
    summary = View([], _summary(result), verdict=[verdict])
    if result.report is None:
        return summary
    # Each workload is meant for only some backends, so a declined case is no news. The benchmark
    # takes few samples on purpose, and the notes on that advise flags that `selftest` lacks.
    attempted = [
        replace(case, caveats=[note for note in case.caveats if note.kind not in SAMPLING_KINDS])
        for case in result.report.cases
        if case.status != "unsupported"
    ]
    benchmark = report_view(replace(result.report, cases=attempted), details=details)
    return replace(summary, results=benchmark.results, notes=benchmark.notes)


def _summary(result: SelfTest) -> list[Text]:
    card = ""
    if gpu := result.gpu:
        card = (
            f" ({gpu.name}, {size(gpu.memory_bytes)}, capability {gpu.compute_capability}, "
            f"driver {gpu.driver or 'unknown'})"
        )
    lines = [
        Text("Summary of embbench selftest, for a bug report", "strong"),
        Text(f"Device: {result.device}{card}, on {result.system}"),
        Text(", ".join(f"{name} {version}" for name, version in result.versions.items())),
    ]
    for check in result.checks:
        word, tone = _STATUSES[check.status]
        lines.append(Text(f"{check.name} {word}: {check.detail}", tone))
    if result.why_no_gpu:
        lines.append(Text(f"No GPU was tested: {result.why_no_gpu}.", "warning"))
    return lines
