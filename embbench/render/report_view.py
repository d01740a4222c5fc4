"""A report as blocks."""

from collections import defaultdict
from typing import Any

from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.dist_view import dist_view
from embbench.render.explain_view import explanation_view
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
    for case in (case for case in report.cases if not report.workloads[case.workload].swept):
        by_workload[case.workload].append(case)
    for name, cases in by_workload.items():
        if not (report.explanation and name == report.explanation.twin):
            blocks += params_overview(name, report.workloads[name].params)
        blocks.append(
            results_table(f"Results for {name}: {kernel_line(report.workloads[name].spec)}", cases)
        )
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
        lines.append(
            Text(
                " ".join(f"{name}={value}" for name, value in environment.switches.items()), "faint"
            )
        )
    return lines


def machine_line(environment: Environment) -> str:
    hardware = environment.hardware
    machine = hardware.gpu.name if hardware.gpu else f"{hardware.cpu}, {hardware.cores:g} cores"
    return f"{environment.device} ({machine}), {counted(environment.threads, 'thread')}, {environment.cache} cache"


def commit_label(environment: Environment) -> str:
    git = environment.git
    return (
        f"commit {git.commit[:8]}{' with uncommitted changes' if git.dirty else ''}"
        if git
        else "no git commit"
    )


def kernel_line(spec: dict[str, Any]) -> str:
    parts = [text.format(spec[name]) for name, text in _KERNEL_FIELDS.items() if name in spec]
    unusual = {"index_dtype": "int64", "layout": "vbe", "placement": "device"}
    parts += [spec[name] for name, usual in unusual.items() if spec.get(name, usual) != usual]
    return ", ".join(parts + ["weighted"] * bool(spec.get("weighted")))


def results_table(title: str, cases: list[Case]) -> Table:
    on_gpu = any(case.host_median_us for case in cases)
    columns = [label_column("backend"), label_column("phase"), Column("median"), Column("interval")]
    columns += [Column("host")] * on_gpu + [
        Column("lookups/s"),
        Column("GB/s"),
        Column("unique GB/s", expendable=2),
    ]
    columns += [Column("vs best", expendable=1), Column("peak memory", expendable=3)]
    ordered = sorted(cases, key=lambda case: case.phase != "forward")
    rows = [[case.backend, case.phase, *_figures(case, cases, on_gpu)] for case in ordered]
    return Table(title, columns, [row + [""] * (len(columns) - len(row)) for row in rows])


def _figures(case: Case, rivals: list[Case], on_gpu: bool) -> list[str | Text]:
    if case.simulated or case.median_us is None:
        return [status_text(case)]
    best = min(rival.median_us for rival in rivals if rival.median_us and rival.phase == case.phase)
    return [
        Text(duration(case.median_us), "strong"),
        f"{duration(case.interval.low_us)} - {duration(case.interval.high_us)}"
        if case.interval
        else "none",
        *[duration(case.host_median_us or 0)] * on_gpu,
        rate(case.lookups_per_s or 0),
        significant(case.gb_per_s or 0),
        significant(case.unique_gb_per_s or 0),
        Text(f"{case.median_us / best:.2f}x", "good" if case.median_us == best else "plain"),
        "" if case.peak_memory_bytes is None else size(case.peak_memory_bytes),
    ]


def remarks(report: Report) -> list[Text]:
    lines = (
        [Text(_method(timed), "faint")]
        if (timed := [case for case in report.cases if case.status == "ok"])
        else []
    )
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
