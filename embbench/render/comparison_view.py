"""A comparison as blocks."""

from collections import Counter
from dataclasses import asdict, replace

from embbench.analysis.case_comparison import CaseComparison
from embbench.analysis.comparison import Comparison
from embbench.render.blocks import Block, Column, Table, Text, Tone, label_column
from embbench.render.spreadsheet import Row
from embbench.units import counted, duration

VERDICT_TONES: dict[str, Tone] = {
    "slower": "bad",
    "failed": "bad",
    "missing": "bad",
    "inconclusive": "warning",
    "faster": "good",
    "unchanged": "plain",
    "new": "plain",
}


def comparison_view(comparison: Comparison) -> list[Block]:
    columns = [
        label_column("case"),
        Column("base", expendable=1),
        Column("head", expendable=1),
        Column("ratio"),
        Column("interval"),
        Column("tolerance", expendable=2),
        label_column("verdict"),
    ]
    how = (
        "pairs of processes that took turns"
        if comparison.paired
        else "processes, allowing for the machine's speed"
    )
    note = f"Ratio is head over base. The intervals hold together with 95% confidence, over {how}."
    blocks: list[Block] = [
        Table(
            f"{comparison.base} -> {comparison.head}",
            columns,
            [_row(line) for line in lines_of(comparison)],
            [note],
        )
    ]
    blocks += [
        Text(f"Differs, {found}", "warning" if found.blocks else "plain")
        for found in comparison.differences
    ]
    blocks += [
        Text(f"{case.id}: {case.note}", VERDICT_TONES[case.verdict])
        for case in comparison.cases
        if case.note
    ]
    blocks += [Text(warning, "warning") for warning in comparison.warnings]
    return [*blocks, Text(summary_line(comparison), "strong")]


def lines_of(comparison: Comparison) -> list[CaseComparison]:
    """One for each time that was judged, named by it where that is not plain."""
    lines = []
    for case in comparison.cases:
        for one in case.metrics or [case]:
            if one.metric == case.metric:  # which carries the case's verdict
                one = case
            is_plain = not case.metrics and one.metric == "call"
            lines.append(one if is_plain else replace(one, id=f"{one.id} ({one.metric})"))
    return lines


def comparison_rows(comparison: Comparison) -> list[Row]:
    rows = []
    for case in comparison.cases:
        row = asdict(case)
        for one in row.pop("metrics"):
            row |= {f"{one['metric']}_{key}": one[key] for key in ("ratio", "low", "high")}
        rows.append(row)
    return rows


def _row(case: CaseComparison) -> list[str | Text]:
    return [
        case.id,
        "" if case.base_us is None else duration(case.base_us),
        "" if case.head_us is None else duration(case.head_us),
        "" if case.ratio is None else f"{case.ratio:.3f}x",
        "" if case.low is None else f"{case.low:.3f} - {case.high:.3f}",
        "" if case.tolerance is None else f"{case.tolerance * 100:g}%",
        Text(case.verdict, VERDICT_TONES[case.verdict]),
    ]


def summary_line(comparison: Comparison) -> str:
    counts = Counter[str](case.verdict for case in comparison.cases)
    parts = [f"{counts[verdict]} {verdict}" for verdict in VERDICT_TONES if counts[verdict]]
    return f"{counted(len(comparison.cases), 'case')}: {', '.join(parts)}."
