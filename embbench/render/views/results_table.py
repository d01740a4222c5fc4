"""A report's cases as one table."""

from collections.abc import Iterable
from typing import Any

from embbench.analysis.caveats import is_cpu_vbe, unequal_work
from embbench.analysis.summary import fastest_backends, same_work
from embbench.notes.note import sentences
from embbench.notes.results import CPU_VBE
from embbench.render.blocks import Column, Table, Text, label_column
from embbench.render.views.ordering import by_phase
from embbench.render.views.rerun import as_argument, shell_line
from embbench.render.views.sweeps import sweeps_of, unswept_name
from embbench.report.records import Case, Interval, Report
from embbench.units import duration, listed, rate, significant, size, times

_KERNEL_FIELDS = {
    "pooling": "{} pooling",
    "weights_dtype": "{} rows",
    "output_dtype": "{} output",
    "optimizer": "{}",
}
_USUAL = {"index_dtype": "int64", "layout": "vbe", "placement": "device"}
_SWITCHES = {
    "weighted": "weighted",
    "weight_gradients": "weight gradients",
    "experimental_tbe": "experimental TBE",
}
_COLUMNS = [
    label_column("backend"),
    label_column("phase"),
    Column("median"),
    Column("interval"),
    Column("device"),
    Column("host", expendable=3),
    Column("vs best", expendable=1),
    Column("vs first"),
    Column("lookups/s", expendable=4),
    Column("GB/s", expendable=2),
    Column("unique GB/s", expendable=5),
    Column("peak memory", expendable=6),
]
_DETAILED = ("unique GB/s",)

Cells = dict[str, str | Text]  # by the column's title


def kernel_parts(spec: dict[str, Any]) -> list[str]:
    parts = [text.format(spec[name]) for name, text in _KERNEL_FIELDS.items() if name in spec]
    parts = [part.replace("none pooling", "no pooling") for part in parts]
    parts += [spec[name] for name, usual in _USUAL.items() if spec.get(name, usual) != usual]
    if decay := spec.get("weight_decay"):
        parts.append(f"weight decay {decay:g} ({spec['weight_decay_mode']})")
    if bound := spec.get("max_gradient"):
        parts.append(f"clipped at {bound:g}")
    if (mode := spec.get("bounds_check_mode", "warning")) != "warning":
        parts.append(f"bounds check {mode}")
    if (alignment := spec.get("row_alignment", 1)) > 1:
        parts.append(f"rows aligned to {alignment} bytes")
    return parts + [text for name, text in _SWITCHES.items() if spec.get(name)]


def shared_kernel_parts(report: Report, names: Iterable[str]) -> list[str]:
    first, *others = [kernel_parts(report.workloads[name].spec) for name in names]
    return [part for part in first if all(part in parts for parts in others)]


def results_table(report: Report, *, details: bool = False) -> Table:
    names = list(dict.fromkeys(case.workload for case in report.cases))
    titled = list(dict.fromkeys(unswept_name(report, name) for name in names))
    firsts = _first_of_each_sweep(report)
    groups, fastest = same_work(report.cases), fastest_backends(report.cases)
    rows = []
    for case in _in_order(report):
        work = case.workload, case.phase
        cells = _cells(case, firsts.get(case.id)) | report.workloads[case.workload].swept
        if case.is_timed and work in fastest:
            cells["vs best"] = _against_best(case, groups[work], fastest[work])
        if len(titled) > 1:
            cells["workload"] = unswept_name(report, case.workload)
        rows.append(cells)
    swept = dict.fromkeys(field for name in names for field in report.workloads[name].swept)
    columns = [
        column
        for column in (*map(label_column, ("workload", *swept)), *_COLUMNS)
        if any(column.title in cells for cells in rows)
        and (details or column.title not in _DETAILED)
    ]
    title = f"Results for {listed(titled, 'workloads', most=1)}"
    if shared := shared_kernel_parts(report, names):
        title += f": {', '.join(shared)}"
    return Table(
        title,
        columns,
        [[cells.get(column.title, "") for column in columns] for cells in rows],
        _notes(report, firsts),
    )


def marked_backend(case: Case) -> str:
    return f"{case.backend}*" if is_cpu_vbe(case) else case.backend


def _first_of_each_sweep(report: Report) -> dict[str, Case]:
    """For each swept case, the one with the first values, the same backend and the same phase."""
    firsts = {}
    for cases in sweeps_of(report).values():
        first: dict[tuple[str, str], Case] = {}
        for case in cases:
            # Two ranks' calls of one name hold different tables.
            if case.is_timed and "owner" not in report.workloads[case.workload].swept:
                firsts[case.id] = first.setdefault((case.backend, case.phase), case)
    return firsts


def _in_order(report: Report) -> list[Case]:
    """Keeps the cases of a workload, or of a sweep, together: by phase, then by backend."""
    sweep_of = {case.id: name for name, cases in sweeps_of(report).items() for case in cases}
    groups: dict[str, list[Case]] = {}
    for case in report.cases:
        groups.setdefault(sweep_of.get(case.id, case.workload), []).append(case)
    backends = list(dict.fromkeys(case.backend for case in report.cases))
    return [
        case
        for cases in groups.values()
        for case in by_phase(sorted(cases, key=lambda case: backends.index(case.backend)))
    ]


def _cells(case: Case, first: Case | None) -> Cells:
    cells: Cells = {"backend": case.backend, "phase": case.phase}
    if is_cpu_vbe(case):
        cells["backend"] = Text(marked_backend(case), "warning")
    if case.simulated or case.median_us is None:
        return cells | {"median": status_text(case)}
    cells |= {
        "median": Text(duration(case.median_us), "strong"),
        "lookups/s": rate(case.lookups_per_s or 0),
        "GB/s": significant(case.gb_per_s or 0),
        "unique GB/s": significant(case.unique_gb_per_s or 0),
    }
    if case.interval:
        cells["interval"] = interval_text(case.interval)
    if case.host_median_us or case.device_median_us:
        device_us = case.device_median_us
        cells["device"] = Text(duration(device_us), "strong") if device_us else "none"
        cells["host"] = duration(case.host_median_us or 0)
    if first and first.median_us:
        cells["vs first"] = times(case.median_us / first.median_us)
    if case.peak_memory_bytes is not None:
        cells["peak memory"] = size(case.peak_memory_bytes)
    return cells


def _against_best(case: Case, group: list[Case], winner: Case | None) -> Text:
    best_us = min(other.median_us for other in group if other.median_us)
    return Text(times((case.median_us or 0) / best_us), "good" if case is winner else "plain")


def interval_text(interval: Interval | None) -> str:
    return f"{duration(interval.low_us)} - {duration(interval.high_us)}" if interval else "none"


def status_text(case: Case) -> Text:
    if case.simulated:
        return Text("meaningless", "warning")
    return Text(case.status, "bad" if case.status == "failed" else "warning")


def marked_lines(report: Report, path: str | None) -> list[Text]:
    """What the star means. `path` is where the report is stored, which a command can run again."""
    marked = next(filter(is_cpu_vbe, report.cases), None)
    if marked is None:
        return []
    (meaning,) = sentences(note for note in marked.caveats if note.kind == CPU_VBE)
    if path is None:
        return [Text(f"* {meaning} --layout padded times it without VBE.", "warning")]
    stored = as_argument(path)
    command = ["embbench", "run", stored, "--backend", marked.backend, "--layout", "padded"]
    return [
        Text(f"* {meaning} To time it without VBE:", "warning"),
        Text(shell_line(command), "command"),
    ]


def _notes(report: Report, firsts: dict[str, Case]) -> list[str]:
    notes = []
    if timed := [case for case in report.cases if case.is_timed]:
        notes.append(_method(timed))
    notes += sentences(unequal_work(same_work(report.cases).values(), '"vs best"'))
    if firsts:
        notes.append('"vs first" divides each time by the time at the start of its sweep.')
        pairs = [(firsts[case.id], case) for case in report.cases if case.id in firsts]
        notes += sentences(unequal_work(pairs, '"vs first"'))
    if report.environment.hardware.gpu:
        notes += _rate_clocks(report.cases)
    return notes


def _rate_clocks(cases: list[Case]) -> list[str]:
    phases_of: dict[str, dict[str, None]] = {}
    for case in cases:
        if case.rate_clock:
            phases_of.setdefault(case.rate_clock, {})[case.phase] = None
    clauses = [f"{clock} time in {listed(list(phases))}" for clock, phases in phases_of.items()]
    return [f"Lookups/s and GB/s use the {', and the '.join(clauses)}."] if clauses else []


def _method(cases: list[Case]) -> str:
    fewest = min(cases, key=lambda case: len(case.samples_us))
    processes = f"{len(fewest.samples_us):,} fresh processes"
    verified = "Results are verified in float64."
    if fewest.interval is None:
        return verified
    interval = f"{fewest.interval.confidence:.0%} interval"
    return f"{verified} A time is the median of {processes}, with a {interval}."
