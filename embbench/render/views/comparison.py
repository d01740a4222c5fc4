"""A comparison as blocks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from embbench.analysis.compare.case_comparison import CaseComparison
from embbench.analysis.compare.comparison import Comparison
from embbench.analysis.folding import named
from embbench.notes.note import sentences
from embbench.render.blocks import Column, Table, Text, Tone, label_column
from embbench.render.view import Row, View
from embbench.units import counted, duration

VERDICT_TONES: dict[str, Tone] = {
    "slower": "bad",
    "failed": "bad",
    "missing": "bad",
    "inconclusive": "warning",
    "faster": "good",
    "fixed": "good",
    "unchanged": "plain",
    "new": "plain",
}


_SAID_AS = {"unchanged": "not slower"}  # it may well be faster
_ROWS_SEEN_AT_A_GLANCE = 10
_NAMED_FAILURES = 5
_QUOTIENT_AGREES = 0.01


def said_as(verdict: str) -> str:
    return _SAID_AS.get(verdict, verdict)


def comparison_view(comparison: Comparison, reruns: Mapping[str, list[Text]] | None = None) -> View:
    """`reruns` say how to run a failed case alone, by its id."""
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
    base = _side(comparison.base, comparison.base_commit, comparison.head_commit)
    head = _side(comparison.head, comparison.head_commit, comparison.base_commit)
    table = Table(f"{base} -> {head}", columns, list(map(_row, lines)), _notes(comparison, lines))
    title = f"{head} (head) against {base} (base)"
    remarks = list(_remarks(comparison, reruns or {}))
    return View([table], list(_conclusion(comparison, lines)), remarks, title=title)


def _side(label: str, commit: str | None, other_commit: str | None) -> str:
    is_news = commit and commit != other_commit and commit[:8] not in label
    return f"{label} at {commit[:8]}" if commit and is_news else label


def _remarks(comparison: Comparison, reruns: Mapping[str, list[Text]]) -> Iterator[Text]:
    for difference in comparison.differences:
        yield Text(f"Differs, {difference}", "warning" if difference.blocks else "plain")
    yield from (Text(warning, "warning") for warning in comparison.warnings)
    noted: dict[tuple[str, str], list[str]] = defaultdict(list)
    for case in comparison.cases:
        if case.note:
            noted[case.verdict, case.note].append(case.id)
    for (verdict, note), ids in noted.items():
        yield Text(f"{named(ids)}: {note}", VERDICT_TONES[verdict])
        yield from reruns.get(ids[0], [])
    # These have no row, so each is named.
    by_reason: dict[str | None, list[str]] = defaultdict(list)
    for case_not_run in comparison.unjudged:
        by_reason[case_not_run.reason].append(case_not_run.id)
    for reason, ids in by_reason.items():
        yield Text(
            f"{', '.join(ids)}: not judged, since neither side could run it: {reason}", "warning"
        )


def _conclusion(comparison: Comparison, lines: list[CaseComparison]) -> Iterator[Text]:
    if len(lines) > _ROWS_SEEN_AT_A_GLANCE:
        failing = [line for line in lines if VERDICT_TONES[line.verdict] == "bad"]
        for line in sorted(failing, key=lambda line: -(line.ratio or math.inf))[:_NAMED_FAILURES]:
            by = f": {line.ratio:.3f}x ({line.low:.3f} - {line.high:.3f})" if line.low else ""
            yield Text(f"{line.id} {'is slower' if by else line.verdict}{by}", "bad")
    if mean := comparison.geometric_mean:
        interval = f" ({mean.low:.3f} - {mean.high:.3f})" if mean.low else ""
        yield Text(f"Geometric mean of {mean.cases} cases: {mean.ratio:.3f}x{interval}")
    yield Text(_summary_line(comparison), "strong")
    yield Text(comparison.gate.reason, "good" if comparison.passed else "bad")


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
        for line in case.metrics or [case]:
            if line.metric == case.metric:  # which carries the case's verdict
                line = case
            is_plain = not case.metrics and line.metric == "call"
            lines.append(line if is_plain else replace(line, id=f"{line.id} ({line.metric})"))
    return lines


def comparison_rows(comparison: Comparison) -> list[Row]:
    rows = []
    for case in comparison.cases:
        row = asdict(case)
        for by_metric in row.pop("metrics"):
            row |= {
                f"{by_metric['metric']}_{key}": by_metric[key] for key in ("ratio", "low", "high")
            }
        del row["caveats"]
        rows.append(row | {"warnings": "; ".join(sentences(case.caveats))})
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


def _summary_line(comparison: Comparison) -> str:
    counts = Counter[str](case.verdict for case in comparison.cases)
    parts = [
        f"{counts[verdict]} {said_as(verdict)}" for verdict in VERDICT_TONES if counts[verdict]
    ]
    if comparison.unjudged:
        parts.append(f"{len(comparison.unjudged)} not judged")
    total = len(comparison.cases) + len(comparison.unjudged)
    return f"{counted(total, 'case')}: {', '.join(parts)}."
