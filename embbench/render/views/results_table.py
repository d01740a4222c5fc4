"""A report's cases as one table."""

import re
import shlex
from collections.abc import Iterable
from typing import Any

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.fastest import fastest_backends, same_work
from embbench.analysis.unequal_work import unequal_work
from embbench.notes.note import sentences
from embbench.render.blocks import Column, Table, Text, label_column
from embbench.render.views.ordering import by_phase
from embbench.render.views.sweeps import sweeps_of
from embbench.report.records import Case, Interval, Report
from embbench.units import counted, duration, listed, rate, significant, size

_KERNEL_FIELDS = {
    "pooling": "{} pooling",
    "weights_dtype": "{} rows",
    "output_dtype": "{} output",
    "optimizer": "{}",
}
_USUAL = {"index_dtype": "int64", "layout": "vbe", "placement": "device"}
_SWITCHES = {"weighted": "weighted", "weight_gradients": "weight gradients"}
_COLUMNS = [
    label_column("workload"),
    label_column("backend"),
    label_column("phase"),
    Column("median"),
    Column("interval"),
    Column("device"),
    Column("host", expendable=3),
    Column("vs first"),
    Column("lookups/s", expendable=4),
    Column("GB/s", expendable=2),
    Column("unique GB/s", expendable=5),
    Column("vs best", expendable=1),
    Column("peak memory", expendable=6),
    label_column("note", expendable=7),
]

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
    return parts + [text for name, text in _SWITCHES.items() if spec.get(name)]


def shared_kernel_parts(report: Report, names: Iterable[str]) -> list[str]:
    first, *others = [kernel_parts(report.workloads[name].spec) for name in names]
    return [part for part in first if all(part in parts for parts in others)]


def results_table(report: Report, path: str | None) -> Table:
    """`path` is where the report is stored, for a command that takes it as its WORKLOAD."""
    names = list(dict.fromkeys(case.workload for case in report.cases))
    firsts = _first_of_each_sweep(report)
    groups, fastest = same_work(report.cases), fastest_backends(report.cases)
    rows = []
    for case in _in_order(report):
        work = case.workload, case.phase
        cells = _cells(case, firsts.get(case.id))
        if case.is_timed and work in fastest:
            cells["vs best"] = _against_best(case, groups[work], fastest[work])
        if len(names) > 1:
            cells["workload"] = case.workload
        if is_cpu_vbe(case):
            cells["backend"] = Text(f"{case.backend}*", "warning")
            cells["note"] = Text("* CPU VBE; --layout padded gives its fixed-batch time", "warning")
        rows.append(cells)
    columns = [column for column in _COLUMNS if any(column.title in cells for cells in rows)]
    title = f"Results for {listed(names, 'workloads', most=1)}"
    if shared := shared_kernel_parts(report, names):
        title += f": {', '.join(shared)}"
    return Table(
        title,
        columns,
        [[cells.get(column.title, "") for column in columns] for cells in rows],
        _notes(report, path, firsts),
    )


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
    """Backends lie together in a workload, and swept values in a sweep."""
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
    if case.simulated or case.median_us is None:
        return cells | {"median": status_text(case)}
    cells |= {
        "median": Text(duration(case.median_us), "strong"),
        "interval": interval_text(case.interval),
        "lookups/s": rate(case.lookups_per_s or 0),
        "GB/s": significant(case.gb_per_s or 0),
        "unique GB/s": significant(case.unique_gb_per_s or 0),
    }
    if case.host_median_us or case.device_median_us:
        device_us = case.device_median_us
        cells["device"] = Text(duration(device_us), "strong") if device_us else "none"
        cells["host"] = duration(case.host_median_us or 0)
    if first and first.median_us:
        cells["vs first"] = f"{case.median_us / first.median_us:.2f}x"
    if case.peak_memory_bytes is not None:
        cells["peak memory"] = size(case.peak_memory_bytes)
    return cells


def _against_best(case: Case, group: list[Case], winner: Case | None) -> Text:
    best_us = min(other.median_us for other in group if other.median_us)
    return Text(f"{(case.median_us or 0) / best_us:.2f}x", "good" if case is winner else "plain")


def interval_text(interval: Interval | None) -> str:
    return f"{duration(interval.low_us)} - {duration(interval.high_us)}" if interval else "none"


def status_text(case: Case) -> Text:
    if case.simulated:
        return Text("meaningless", "warning")
    return Text(case.status, "bad" if case.status == "failed" else "warning")


def _notes(report: Report, path: str | None, firsts: dict[str, Case]) -> list[str]:
    notes = []
    if marked := next(filter(is_cpu_vbe, report.cases), None):
        stored = re.sub("^-", "./-", path or "REPORT")  # or it would be taken for a flag
        notes.append(
            "* Mostly CPU metadata work, which does not predict a GPU. For its fixed-batch time: "
            f"embbench run {shlex.quote(stored)} --backend {shlex.quote(marked.backend)} "
            "--layout padded"
        )
    notes += sentences(unequal_work(same_work(report.cases).values(), '"vs best"'))
    if firsts:
        notes.append('"vs first" is the time over that of the first swept values.')
        pairs = [(firsts[case.id], case) for case in report.cases if case.id in firsts]
        notes += sentences(unequal_work(pairs, '"vs first"'))
    if report.environment.hardware.gpu:
        notes += _rate_clocks(report.cases)
    if timed := [case for case in report.cases if case.status == "ok"]:
        notes.append(_method(timed))
    return notes


def _rate_clocks(cases: list[Case]) -> list[str]:
    phases_of: dict[str, dict[str, None]] = {}
    for case in cases:
        if case.rate_clock:
            phases_of.setdefault(case.rate_clock, {})[case.phase] = None
    clauses = [f"{clock} time in {listed(list(phases))}" for clock, phases in phases_of.items()]
    return [f"Rates go by {', and by '.join(clauses)}."] if clauses else []


def _method(cases: list[Case]) -> str:
    fewest = min(cases, key=lambda case: len(case.samples_us))
    processes = counted(len(fewest.samples_us), "fresh process", "fresh processes")
    interval = f", with a {fewest.interval.confidence:.0%} interval" if fewest.interval else ""
    return f"Verified in float64; the median of {processes}{interval}."
