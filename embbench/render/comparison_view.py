"""A comparison as blocks."""

from collections import Counter, defaultdict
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


_SAID_AS = {"unchanged": "not slower"}  # it may well be faster
_QUOTIENT_AGREES = 0.01


def said_as(verdict: str) -> str:
    return _SAID_AS.get(verdict, verdict)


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
    lines = lines_of(comparison)
    title = f"{comparison.base} -> {comparison.head}"
    blocks: list[Block] = [Table(title, columns, list(map(_row, lines)), _notes(comparison, lines))]
    for found in comparison.differences:
        blocks.append(Text(f"Differs, {found}", "warning" if found.blocks else "plain"))
    noted: dict[tuple[str, str], list[str]] = defaultdict(list)
    for case in comparison.cases:
        if case.note:
            noted[case.verdict, case.note].append(case.id)
    for case_not_run in comparison.unjudged:
        note = f"not judged, since neither side could run it: {case_not_run.reason}"
        noted["inconclusive", note].append(case_not_run.id)
    for (verdict, note), ids in noted.items():
        blocks.append(Text(f"{', '.join(ids)}: {note}", VERDICT_TONES[verdict]))
    blocks += [Text(warning, "warning") for warning in comparison.warnings]
    if mean := comparison.geometric_mean:
        interval = f" ({mean.low:.3f} - {mean.high:.3f})" if mean.low else ""
        blocks.append(Text(f"Geometric mean of {mean.cases} cases: {mean.ratio:.3f}x{interval}"))
    return [*blocks, Text(summary_line(comparison), "strong")]


def _notes(comparison: Comparison, lines: list[CaseComparison]) -> list[str]:
    how = "hold together with 95% confidence, over runs, allowing for the machine's speed"
    if comparison.paired:
        how = "are at 95%, over pairs of processes that took turns; the lower ends hold together"
    notes = [f"Ratio is head over base. The intervals {how}."]
    if any(case.confirmed for case in comparison.cases):
        notes.append("A case marked (pairs) was measured again just now, in pairs at the commits.")
    if any(map(_differs_from_quotient, lines)):
        notes.append(
            "A ratio from pairs is of samples taken in turn, with outliers trimmed, so it differs "
            "from the quotient of the two times where the machine's speed moved."
        )
    return notes


def _differs_from_quotient(case: CaseComparison) -> bool:
    if not (case.ratio and case.base_us and case.head_us):
        return False
    return abs(case.head_us / case.base_us / case.ratio - 1) > _QUOTIENT_AGREES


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
    verdict = f"{said_as(case.verdict)} (pairs)" if case.confirmed else said_as(case.verdict)
    return [
        case.id,
        "" if case.base_us is None else duration(case.base_us),
        "" if case.head_us is None else duration(case.head_us),
        "" if case.ratio is None else f"{case.ratio:.3f}x",
        "" if case.low is None else f"{case.low:.3f} - {case.high:.3f}",
        "" if case.tolerance is None else f"{case.tolerance * 100:g}%",
        Text(verdict, VERDICT_TONES[case.verdict]),
    ]


def summary_line(comparison: Comparison) -> str:
    counts = Counter[str](case.verdict for case in comparison.cases)
    parts = [f"{counts[one]} {said_as(one)}" for one in VERDICT_TONES if counts[one]]
    if comparison.unjudged:
        parts.append(f"{len(comparison.unjudged)} not judged")
    total = len(comparison.cases) + len(comparison.unjudged)
    return f"{counted(total, 'case')}: {', '.join(parts)}."
