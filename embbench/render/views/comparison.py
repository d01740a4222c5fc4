"""A comparison as blocks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from embbench.analysis.caveats import NOISE_KINDS, folded, named
from embbench.analysis.compare.case_comparison import CaseComparison, Operator
from embbench.analysis.compare.comparison import Comparison
from embbench.lists import grouped, listed_up_to
from embbench.notes import sentences
from embbench.render.blocks import (
    CASE,
    Cells,
    Label,
    Row,
    Table,
    Text,
    Tone,
    View,
    if_known,
    ratio_interval,
    table_of,
    warnings,
    with_rows,
)
from embbench.render.views.rows import in_one_cell, picked
from embbench.report.records import OUTSIDE_KERNELS, OUTSIDE_OPERATORS
from embbench.units import counted, duration, significant, size, times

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

SHOWN_CALLS = 6  # of a model
_NOTES_ON_A_MODEL = 4
_EXPLAINED_CASES, _SHOWN_OPERATORS = 3, 6
_OUTSIDE = {
    OUTSIDE_OPERATORS: "operators: in Python, or in code that torch's profiler does not see",
    OUTSIDE_KERNELS: "kernels: in the time for which the GPU waits for the host",
}


def said_as(verdict: str) -> str:
    return verdict.replace("unchanged", "not slower")  # it may well be faster


def comparison_view(
    comparison: Comparison, reruns: Mapping[str, list[Text]] | None = None, *, details: bool = False
) -> View:
    """`reruns` say how to run a failed case alone, by its id."""
    base, head = comparison.base, comparison.head
    if comparison.base_commit != comparison.head_commit:
        base, head = _at(base, comparison.base_commit), _at(head, comparison.head_commit)
    lines = lines_of(comparison)
    title = f"{base} -> {head}"
    if tolerances := sorted({line.tolerance for line in lines if line.tolerance is not None}):
        title += f", with a tolerance of {' or '.join(f'{each * 100:g}%' for each in tolerances)}"
    others = [_row(line) for line in lines if not line.label]
    calls = [_row(line) for line in sorted(lines, key=_gravity) if line.label]
    tables = with_rows(
        table_of(title, others),
        table_of(
            "Calls, the gravest first" if others else title,
            calls,
            most=None if details else SHOWN_CALLS,
        ),
    )
    tables[-1].notes.extend(_table_notes(comparison))
    return View(
        [*tables, *_operator_tables(comparison, details)],
        [Text(_summary(comparison))] if comparison.cases[1:] or comparison.unjudged else [],
        [*_warnings(comparison, details), *_remarks(comparison, reruns or {}, details)],
        title=f"{head} (head) against {base} (base)",
        verdict=[Text(comparison.gate.reason, "good" if comparison.passed else "bad")],
    )


def _at(label: str, commit: str | None) -> str:
    return f"{label} at {commit[:8]}" if commit and commit[:8] not in label else label


def _table_notes(comparison: Comparison) -> Iterator[str]:
    if any(case.calls for case in comparison.cases):
        yield (
            "A rank's time adds up its calls, without communication. "
            "Table memory is the fullest rank's."
        )
    if is_confirmed := any(case.confirmed for case in comparison.cases):
        yield "(pairs) marks a case that was measured again just now, at the two commits."
    if is_confirmed or comparison.paired:
        yield "head/base is of samples taken in turns, so it can differ from the times' quotient."


def _warnings(comparison: Comparison, details: bool) -> list[Text]:
    """What the sides were chosen to differ in is in the title. An interval shows the noise."""
    notes = [
        (case.id, note)
        for case in comparison.cases
        for note in case.caveats
        if details or note.kind not in NOISE_KINDS
    ]
    unlike = [each for each in comparison.differences if details or not each.expected]
    most = len(unlike) if details else 6
    differences = [f"The sides differ in {listed_up_to(unlike, most)}."] if unlike else []
    return warnings(differences + sentences(comparison.caveats) + folded(notes))


def _gravity(case: CaseComparison) -> tuple[int, float]:
    """By verdict, and then by the time that was lost or won."""
    change_us = (case.head_us or 0) - (case.base_us or 0)
    return list(VERDICT_TONES).index(case.verdict), -abs(change_us)


def _row(case: CaseComparison) -> Cells:
    verdict = f"{said_as(case.verdict)} (pairs)" if case.confirmed else said_as(case.verdict)
    memory = filter(None, (case.base_table_bytes, case.head_table_bytes))
    return {
        CASE: case.label or case.id,
        "base": if_known(duration, case.base_us),
        "head": if_known(duration, case.head_us),
        "head/base": f"{significant(case.ratio, 4)}x" if case.ratio else "",
        "95% interval": ratio_interval(case.low, case.high, 4),
        Label("verdict"): Text(verdict, VERDICT_TONES[case.verdict]),
        "table memory": " -> ".join(dict.fromkeys(map(size, memory))),
    }


def _operator_tables(comparison: Comparison, details: bool) -> Iterator[Table]:
    cases = [case for case in comparison.cases if case.operators and (details or case.has_changed)]
    cases.sort(key=lambda case: (not case.calls, _gravity(case)))
    most = 1 if comparison.is_of_a_model else _EXPLAINED_CASES
    for case in cases if details else cases[:most]:
        leading, notes = case.leading_operators, []
        if case.has_changed and (where := _OUTSIDE.get(case.operators[0].name)):
            notes.append(f"The largest change lies outside all {where}.")
        if not details and (others := [each.name for each in leading[_SHOWN_OPERATORS:]]):
            notes.append(f"--details also has {listed_up_to(others, 2)}.")
        title = f"What changed in {case.id}" if case.has_changed else f"Operators of {case.id}"
        shown = case.operators if details else leading[:_SHOWN_OPERATORS]
        yield table_of(title, map(_operator_row, shown), notes)
    for suite, operators in comparison.operator_totals.items() if details else ():
        yield table_of(f"Operators of all the cases of {suite}", map(_operator_row, operators))


def _operator_row(operator: Operator) -> Cells:
    sign = "-" if operator.change_us < 0 else "+"
    return {
        Label("operator"): operator.name,
        "base": if_known(duration, operator.base_us) or "not run",
        "head": if_known(duration, operator.head_us) or "not run",
        "change": sign + duration(abs(operator.change_us)),
    }


def _remarks(
    comparison: Comparison, reruns: Mapping[str, list[Text]], details: bool
) -> Iterator[Text]:
    """Why cases failed, and what would settle the open ones. Pairs that pass need nothing more."""
    is_settled = comparison.paired and comparison.passed and not details
    noted = [case for case in comparison.cases if case.note and not (is_settled and case.is_open)]
    noted.sort(key=lambda case: (_gravity(case)[0], case.verdict == "failed" and bool(case.calls)))
    groups = list(grouped(noted, lambda case: (case.verdict, case.note)).values())
    # Each of a model's many calls may have its own words for the same fault.
    most = _NOTES_ON_A_MODEL if comparison.is_of_a_model and not details else len(groups)
    for first, *others in groups[:most]:
        ids = named(case.id for case in (first, *others))
        yield Text(f"{ids}: {first.note}", VERDICT_TONES[first.verdict])
        yield from reruns.get(first.id, [])
    if groups[most:]:
        yield Text("--details has notes on other cases.")
    for reason, group in grouped(comparison.unjudged, lambda case: case.reason).items():
        ids = named(case.id for case in group)
        yield Text(f"{ids}: not judged, since neither side could run it: {reason}", "warning")


def lines_of(comparison: Comparison) -> list[CaseComparison]:
    """One for each time that was judged, named by it where that is not plain."""
    lines = []
    for case in comparison.cases:
        for line in case.metrics or [case]:
            if line.metric == case.metric:  # which carries the case's verdict
                line = case
            is_plain = not case.metrics and line.metric == "call"
            ending = "" if is_plain else f" ({line.metric})"
            label = case.label and case.label + ending
            lines.append(replace(line, id=line.id + ending, label=label))
    return lines


def comparison_rows(comparison: Comparison) -> list[Row]:
    rows, notes = [], in_one_cell(comparison.caveats)
    for case in comparison.cases:
        row = asdict(case)
        for by_metric in case.metrics:
            row |= picked(by_metric, ("ratio", "low", "high"), by_metric.metric + "_{}")
        del row["metrics"], row["caveats"], row["calls"], row["operators"]
        rows.append(row | {"warnings": in_one_cell(case.caveats), "notes": notes})
    return rows


def _summary(comparison: Comparison) -> str:
    counts = Counter(said_as(case.verdict) for case in sorted(comparison.cases, key=_gravity))
    counts.update("not judged" for _ in comparison.unjudged)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    summary = f"{counted(counts.total(), 'case')}: {tally}."
    # A model's calls matter by their times, which a mean of ratios ignores.
    if (mean := comparison.geometric_mean) and not comparison.is_of_a_model:
        interval = f" ({ratio_interval(mean.low, mean.high)})" if mean.low else ""
        summary += f" The geometric mean of head/base is {times(mean.ratio)}{interval}."
    return summary
