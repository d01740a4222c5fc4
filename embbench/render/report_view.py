"""A report as blocks."""

from collections import defaultdict
from typing import Any

from embbench.analysis.unequal_work import unequal_work_among
from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.dist_view import dist_view
from embbench.render.explain_view import explanation_view
from embbench.render.ordering import by_phase
from embbench.render.params_view import params_overview
from embbench.render.sweep_view import status_text, sweep_tables, sweeps_of
from embbench.report.records import Case, Environment, Report
from embbench.units import counted, duration, rate, significant, size

_KERNEL_FIELDS = {
    "pooling": "{} pooling",
    "weights_dtype": "{} rows",
    "output_dtype": "{} output",
    "optimizer": "{}",
}


def report_view(report: Report) -> list[Block]:
    blocks: list[Block] = [*environment_lines(report.environment)]
    by_workload: dict[str, list[Case]] = defaultdict(list)
    for case in report.cases:
        if not report.workloads[case.workload].swept:
            by_workload[case.workload].append(case)
    for name, cases in by_workload.items():
        workload = report.workloads[name]
        is_padded_twin = report.explanation is not None and name == report.explanation.twin
        if not is_padded_twin:
            blocks += params_overview(name, workload.params)
        blocks.append(results_table(f"Results for {name}: {kernel_line(workload.spec)}", cases))
        blocks += _unequal_work_note(cases, report)
    for name, cases in sweeps_of(report).items():
        blocks += sweep_tables(report, name, cases)
    return [*blocks, *dist_view(report), *remarks(report), *explanation_view(report)]


def environment_lines(environment: Environment) -> list[Text]:
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    lines = [
        Text(machine_line(environment), "strong"),
        Text(f"{versions}; {commit_label(environment)}", "faint"),
    ]
    if environment.switches:
        switches = " ".join(f"{name}={value}" for name, value in environment.switches.items())
        lines.append(Text(switches, "faint"))
    return lines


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


def kernel_line(spec: dict[str, Any]) -> str:
    parts = [text.format(spec[name]) for name, text in _KERNEL_FIELDS.items() if name in spec]
    defaults = {"index_dtype": "int64", "layout": "vbe", "placement": "device"}
    parts += [spec[name] for name, usual in defaults.items() if spec.get(name, usual) != usual]
    if spec.get("weighted"):
        parts.append("weighted")
    if spec.get("weight_gradients"):
        parts.append("weight gradients")
    return ", ".join(parts)


def results_table(title: str, cases: list[Case]) -> Table:
    on_gpu = any(case.host_median_us or case.device_median_us for case in cases)
    columns = [label_column("backend"), label_column("phase"), Column("median"), Column("interval")]
    if on_gpu:
        columns += [Column("device"), Column("host", expendable=1)]
    columns += [
        Column("lookups/s"),
        Column("GB/s"),
        Column("unique GB/s", expendable=2),
        Column("vs best", expendable=1),
        Column("peak memory", expendable=3),
    ]
    rows = []
    for case in by_phase(cases):
        row: list[str | Text] = [case.backend, case.phase, *_figures(case, cases, on_gpu)]
        row += [""] * (len(columns) - len(row))  # a case with no time has only its status
        rows.append(row)
    return Table(title, columns, rows)


def _unequal_work_note(cases: list[Case], report: Report) -> list[Text]:
    if not (differences := unequal_work_among(cases, report)):
        return []
    return [Text(f'"vs best" compares unequal work: {"; ".join(differences)}.', "faint")]


def _figures(case: Case, cases: list[Case], on_gpu: bool) -> list[str | Text]:
    if case.simulated or case.median_us is None:
        return [status_text(case)]
    best = min(other.median_us for other in cases if other.median_us and other.phase == case.phase)
    interval = "none"
    if case.interval:
        interval = f"{duration(case.interval.low_us)} - {duration(case.interval.high_us)}"
    times: list[str | Text] = [Text(duration(case.median_us), "strong"), interval]
    if on_gpu:
        device_us = case.device_median_us
        times.append(Text(duration(device_us), "strong") if device_us else "none")
        times.append(duration(case.host_median_us or 0))
    return [
        *times,
        rate(case.lookups_per_s or 0),
        significant(case.gb_per_s or 0),
        significant(case.unique_gb_per_s or 0),
        Text(f"{case.median_us / best:.2f}x", "good" if case.median_us == best else "plain"),
        "" if case.peak_memory_bytes is None else size(case.peak_memory_bytes),
    ]


def remarks(report: Report) -> list[Text]:
    lines = []
    if timed := [case for case in report.cases if case.status == "ok"]:
        lines.append(Text(_method(timed), "faint"))
    if not report.complete:
        lines.append(
            Text("Incomplete: the run stopped early, so cases or processes are missing.", "bad")
        )
    for case in report.cases:
        if case.status != "ok":
            lines.append(Text(f"{case.id} {case.status}: {case.reason}", status_text(case).tone))
        lines += [Text(f"{case.id}: {warning}", "warning") for warning in case.warnings]
    notes = dict.fromkeys(note for record in report.workloads.values() for note in record.notes)
    return lines + [Text(warning, "warning") for warning in (*notes, *report.warnings)]


def _method(cases: list[Case]) -> str:
    fewest = min(cases, key=lambda case: len(case.samples_us))
    processes = counted(len(fewest.samples_us), "fresh process", "fresh processes")
    interval = f", with a {fewest.interval.confidence:.0%} interval" if fewest.interval else ""
    return f"Verified against a float64 reference, then timed: the median of {processes}{interval}."
