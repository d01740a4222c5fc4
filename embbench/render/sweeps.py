"""A sweep's results, pivoted on the swept values."""

from collections import defaultdict

from embbench.render.blocks import Column, Table, Text, label_column
from embbench.render.ordering import by_phase
from embbench.report.records import Case, Report
from embbench.units import duration
from embbench.workload.sweeps import swept_name

_MOST_COLUMNS = 8

Line = tuple[str, ...]  # the other swept values, the backend and the phase


def sweeps_of(report: Report) -> dict[str, list[Case]]:
    """The cases of each swept workload, under its name without the swept values."""
    sweeps = defaultdict(list)
    for case in report.cases:
        if swept := report.workloads[case.workload].swept:
            sweeps[case.workload.removesuffix(swept_name("", swept))].append(case)
    return sweeps


def pivot(report: Report, cases: list[Case]) -> tuple[list[str], dict[Line, dict[str, Case]]]:
    """The swept fields, and each line's cases by the value of the last one."""
    fields = list(report.workloads[cases[0].workload].swept)
    lines: dict[Line, dict[str, Case]] = defaultdict(dict)
    for case in by_phase(cases):
        *others, last = report.workloads[case.workload].swept.values()
        lines[*others, case.backend, case.phase][last] = case
    return fields, lines


def sweep_tables(report: Report, name: str, cases: list[Case]) -> list[Table]:
    fields, lines = pivot(report, cases)
    values = list(dict.fromkeys(value for line in lines.values() for value in line))
    labels = [label_column(title) for title in (*fields[:-1], "backend", "phase")]
    title = (
        f"Sweep of {name} over {', '.join(fields)}: median time, and how far its interval reaches"
    )
    tables = []
    for start in range(0, len(values), _MOST_COLUMNS):
        shown = values[start : start + _MOST_COLUMNS]
        columns = labels + [Column(f"{fields[-1]}={value}") for value in shown]
        rows: list[list[str | Text]] = []
        for line, found in lines.items():
            cells = [_cell(found.get(value)) for value in shown]
            rows.append([*line, *cells])
        tables.append(Table(title, columns, rows))
    return tables


def _cell(case: Case | None) -> str | Text:
    if case is None:
        return ""
    if case.simulated or case.median_us is None:
        return status_text(case)
    device = f", device {duration(case.device_median_us)}" if case.device_median_us else ""
    if case.interval is None:
        return duration(case.median_us) + device
    down = 1 - case.interval.low_us / case.median_us
    up = case.interval.high_us / case.median_us - 1
    return f"{duration(case.median_us)} -{down:.0%}/+{up:.0%}{device}"


def status_text(case: Case) -> Text:
    if case.simulated:
        return Text("meaningless", "warning")
    return Text(case.status, "bad" if case.status == "failed" else "warning")
