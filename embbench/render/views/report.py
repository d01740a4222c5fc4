"""A report as blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator

from embbench.analysis.caveats import folded, is_cpu_vbe
from embbench.notes.note import Note
from embbench.notes.results import CPU_VBE
from embbench.render.blocks import Block, Text, Tone
from embbench.render.view import View
from embbench.render.views import dist as dist_view
from embbench.render.views import explain as explain_view
from embbench.render.views import explain_details
from embbench.render.views import models as models_view
from embbench.render.views.headline import headline, shortfalls
from embbench.render.views.params import overall_table, params_view, suite_table
from embbench.render.views.rerun import rerun_lines
from embbench.render.views.results_table import (
    kernel_parts,
    marked_lines,
    results_table,
    shared_kernel_parts,
)
from embbench.render.views.sweeps import sweeps_of, unswept_name
from embbench.report.records import Case, Environment, Report
from embbench.units import counted, listed

_MOST_NOTES = 12
_OTHER_RANK_ON_A_GPU = (
    "On a GPU another rank may be the slowest, as the times marked * are mostly CPU metadata work."
)


def report_view(report: Report, *, details: bool = False, path: str | None = None) -> View:
    """`path` is where the report is stored."""
    names = list(dict.fromkeys(case.workload for case in report.cases))
    if report.explanation and report.explanation.twin in names[1:]:  # which has the same params
        names.remove(report.explanation.twin)
    if report.explanation and not details:
        return _short_explanation(report, _title(report, names), path)
    notes = [*marked_lines(report, path), *_notes(report, details)]
    notes += _failures(report, details, path)
    background = [
        *environment_lines(report.environment, details),
        *_params(report, names, details),
        *dist_view.counted_load(report),
        *explain_details.background(report),
    ]
    results = [
        *([results_table(report, details=details)] if report.cases else []),
        *models_view.totals_tables(report.models),
        *dist_view.times_by_rank(report, details),
        *explain_view.answers(report),
    ]
    return View(results, list(_conclusion(report)), notes, background, _title(report, names))


def _short_explanation(report: Report, title: str, path: str | None) -> View:
    conclusion = list(_conclusion(report))
    notes = [*marked_lines(report, None), *_notes(report, False)]
    failures = _failures(report, False, path)
    results, notes = explain_view.shortened(report, [*conclusion, *failures], notes)
    background = environment_lines(report.environment, False)
    return View(results, conclusion, [*failures, *notes], background, title, fits_a_screen=True)


def _title(report: Report, names: list[str]) -> str:
    hardware = report.environment.hardware
    backends = listed(list(dict.fromkeys(case.backend for case in report.cases)), "backends")
    what = listed(names, "workloads")
    if (sweeps := sweeps_of(report)) and all(report.workloads[name].swept for name in names):
        what = (
            f"{listed(list(sweeps), 'workloads')} by "
            f"{listed(list(report.workloads[names[0]].swept))}"
        )
    if report.explanation:
        what += " explained"
    if report.sharding:
        what += f" on {counted(report.sharding.world_size, 'rank')}"
    return (
        f"{what}: {backends} on {hardware.gpu.name if hardware.gpu else 'a CPU'}, "
        f"{report.created[:10]}"
    )


def _params(report: Report, names: list[str], details: bool) -> list[Block]:
    params = {name: report.workloads[name].params for name in names}
    # A sweep of the kernel's settings or of the tables' width leaves the batches as they are.
    batches = [
        (unswept_name(report, name), own.features, own.batch_size, own.bag_size)
        for name, own in params.items()
    ]
    blocks: list[Block] = []
    if names and not details and all(batch == batches[0] for batch in batches):
        return [overall_table(batches[0][0] if names[1:] else names[0], list(params.values()))]
    if len(names) > 1:
        shared = shared_kernel_parts(report, {case.workload for case in report.cases})
        kernels = {
            name: ", ".join(
                part for part in kernel_parts(report.workloads[name].spec) if part not in shared
            )
            for name in names
        }
        blocks.append(suite_table(params, kernels))
    for name in names if details else ():
        blocks += params_view(name, params[name], details=True)
    return blocks


def environment_lines(environment: Environment, details: bool) -> list[Text]:
    """Without `details`, only what the user chose: the machine, the commit and the switches."""
    parts = [machine_line(environment)]
    if details or environment.git:
        parts.append(commit_label(environment))
    if details:
        parts.append(", ".join(map(" ".join, environment.versions.items())))
    if environment.switches:
        parts.append(" ".join(map("=".join, environment.switches.items())))
    return [Text(f"Measured on {'; '.join(parts)}", "faint")]


def machine_line(environment: Environment) -> str:
    hardware = environment.hardware
    machine = hardware.gpu.name if hardware.gpu else f"{hardware.cpu}, {hardware.cores:g} cores"
    return (
        f"{environment.device} ({machine}), {counted(environment.threads, 'thread')}, "
        f"{environment.cache} cache"
    )


def commit_label(environment: Environment) -> str:
    git = environment.git
    if git is None:
        return "no git commit"
    changes = " with uncommitted changes" if git.dirty else ""
    return f"commit {git.commit[:8]}{changes}"


def _about(notes: list[tuple[str, Note]], tone: Tone, details: bool) -> list[Text]:
    each = [f"{case_id}: {note.text}" for case_id, note in notes]
    return [Text(line, tone) for line in (each if details else folded(notes))]


def _reasons(cases: Iterable[Case]) -> list[tuple[str, Note]]:
    return [(case.id, Note(case.status, f"{case.status}: {case.reason}")) for case in cases]


def _failures(report: Report, details: bool, path: str | None) -> list[Text]:
    """Each reason, and under it the command that reruns the first case that has it."""
    by_reason: dict[str | None, list[Case]] = {}
    for case in report.cases:
        if case.status == "failed":
            by_reason.setdefault(case.reason, []).append(case)
    lines = []
    for cases in by_reason.values():
        lines += _about(_reasons(cases), "bad", details)
        if path:
            lines += rerun_lines(report, cases[0], path)
    return lines


def _notes(report: Report, details: bool) -> list[Text]:
    unsupported = [case for case in report.cases if case.status == "unsupported"]
    counts = Counter(note.text for record in report.workloads.values() for note in record.caveats)
    total = len(report.workloads)
    of_workloads = [
        note if count in (1, total) else f"{note} This applies to {count:,} of {total:,} workloads."
        for note, count in counts.items()
    ]
    if not details and len(of_workloads) > _MOST_NOTES:
        more = counted(len(of_workloads) - _MOST_NOTES, "more note")
        of_workloads[_MOST_NOTES:] = [f"--details shows {more} like these."]
    of_the_run = [note.text for note in report.caveats]
    of_cases = [
        (case.id, note)
        for case in report.cases
        for note in case.caveats
        if note.kind != CPU_VBE  # which the results table marks
    ]
    return [
        *(Text(note, "warning") for note in (*of_workloads, *of_the_run)),
        *_about(of_cases, "warning", details),
        *_about(_reasons(unsupported), "warning", details),
    ]


def _conclusion(report: Report) -> Iterator[Text]:
    if report.explanation:
        yield from map(Text, report.explanation.findings)
    yield from dist_view.stragglers(report)
    if slowest := list(models_view.slowest_ranks(report.models)):
        yield from slowest
        if any(map(is_cpu_vbe, report.cases)):
            yield Text(_OTHER_RANK_ON_A_GPU, "warning")
    if not report.explanation:
        yield from headline(report, has_own_findings=bool(slowest))
    yield from shortfalls(report)
