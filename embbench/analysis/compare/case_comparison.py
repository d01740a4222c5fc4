"""Judges each case by each of its times, and says which operators account for a change."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from embbench.analysis.caveats import NOISE_KINDS
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sides import Match
from embbench.analysis.estimates import (
    Estimate,
    Run,
    Verdict,
    error_rate_of_each,
    finite_exp,
    judge,
    paired,
    unpaired,
)
from embbench.analysis.models import summed_operators, table_bytes
from embbench.analysis.times import Metric, by_metric, metrics_to_judge, process_medians
from embbench.lists import distinct
from embbench.notes import Note
from embbench.report.records import Case, Pairing

ENOUGH_PROCESSES, ENOUGH_PAIRS = 5, 10
_FEWEST_TO_AGREE, _MARGIN_OF_ONE_CASE, _LEAST_COMMON_MARGIN = 3, 0.13, 0.05
_GRAVEST_FIRST = ("slower", "inconclusive", "faster", "unchanged")
_UNEXPLAINED_SHARE = 0.25  # of a case's change; within it, operators may differ by noise


@dataclass(frozen=True)
class Operator:
    name: str
    base_us: float | None  # None if that side did not run it
    head_us: float | None

    @property
    def change_us(self) -> float:
        return (self.head_us or 0) - (self.base_us or 0)


@dataclass(frozen=True)
class CaseComparison:
    id: str
    verdict: Verdict
    ratio: float | None = None  # head over base
    low: float | None = None
    high: float | None = None
    base_us: float | None = None  # the geometric mean of the processes' medians
    head_us: float | None = None
    tolerance: float | None = None
    note: str | None = None
    metric: Metric = "call"  # the time that these figures are of
    # Where both times were judged, each one's result. The figures above are the graver one's.
    metrics: "list[CaseComparison]" = field(default_factory=list)
    confirmed: bool = False  # the figures are of pairs that `compare --confirm` measured
    caveats: list[Note] = field(default_factory=list)  # of either side's time
    corrected_ratio: float | None = None  # of separate runs: less what the machine's speed explains
    suspect: bool = False  # separate runs make it look clearly slower, but do not prove it
    base_table_bytes: int | None = None  # of a model: its fullest rank's
    head_table_bytes: int | None = None
    calls: list[str] = field(default_factory=list)  # of a model's slowest rank: its calls' ids
    label: str | None = None  # of a model's call: what a table calls it
    operators: list[Operator] = field(default_factory=list)  # where `ab` profiled it

    @property
    def upper_ends(self) -> list[float | None]:
        """Of each time that was judged."""
        return [self.high, *(by_metric.high for by_metric in self.metrics)]

    @property
    def rules_out_twice_the_tolerance(self) -> bool:
        bound = 1 + 2 * (self.tolerance or 0)
        return all(high is not None and high <= bound for high in self.upper_ends)

    @property
    def is_open(self) -> bool:
        """Whether more measuring could give it a verdict."""
        return self.verdict == "inconclusive" and self.high is not None

    @property
    def has_changed(self) -> bool:
        return self.verdict in ("slower", "faster")

    @property
    def leading_operators(self) -> list[Operator]:
        """Those that account for the change, and those that only one side runs."""
        rest_us = whole_us = sum(operator.change_us for operator in self.operators)
        leading = []
        for operator in self.operators:
            is_needed = abs(rest_us) > _UNEXPLAINED_SHARE * abs(whole_us)
            if is_needed or None in (operator.base_us, operator.head_us):
                leading.append(operator)
            if is_needed:
                rest_us -= operator.change_us
        return leading


def judge_cases(
    matches: Sequence[Match], judging: JudgeOptions, pairing: Pairing | None
) -> list[CaseComparison]:
    """A side must have run each of `matches`. They have a `pairing` if the sides took turns."""
    intervals = sum(
        len(metrics_to_judge(match.base + match.head, judging.metric))
        for match in matches
        if match.base and match.head
    )

    def estimate_of(base: Sequence[Case], head: Sequence[Case]) -> Estimate:
        if not pairing:
            runs = list(map(Run.of, base)), list(map(Run.of, head))
            return unpaired(*runs, error_rate_of_each(intervals))
        # Any case can raise a false alarm, so the lower ends share the error rate. A slowdown is
        # missed only by its own case's upper end, which therefore need not.
        rates = (error_rate_of_each(count, pairing.looks) for count in (intervals, 1))
        shared, single = (
            paired(base[0].samples_us, head[0].samples_us, rate, pairing.pairs_per_server)
            for rate in rates
        )
        return replace(shared, high=single.high, is_paired=True)

    cases = [
        replace(
            _without_a_ratio(match) or _gravest(match, judging, estimate_of),
            caveats=_caveats(match, bool(pairing)),
            base_table_bytes=table_bytes(match.base),
            head_table_bytes=table_bytes(match.head),
            operators=operators_of(match.base, match.head) if pairing else [],
            calls=[call.id for call in getattr(match.cases[0], "calls", ())],
        )
        for match in matches
    ]
    return _with_common_slowdown(cases)


def _gravest(
    match: Match, judging: JudgeOptions, estimate_of: Callable[..., Estimate]
) -> CaseComparison:
    """Judges each of the case's times."""
    head, tolerance = match.head, judging.tolerances.of(match.id)
    base = [case for case in match.base if case.status == "ok"]  # a pooled run may have failed
    each = []
    for metric in metrics_to_judge(base + head, judging.metric):
        before, after = ([by_metric(case, metric) for case in side] for side in (base, head))
        estimate = estimate_of(before, after)
        verdict = judge(estimate, tolerance)
        is_open, halfway_to_proof = verdict == "inconclusive", finite_exp(estimate.noise / 2)
        judged = CaseComparison(
            match.id,
            verdict,
            *estimate.with_ends,
            pooled_us(before),
            pooled_us(after),
            tolerance,
            _what_would_settle(estimate, tolerance) if is_open else None,
            metric,
            corrected_ratio=estimate.corrected,
            suspect=is_open and (estimate.least or 0) > (1 + tolerance) * halfway_to_proof,
        )
        each.append(judged)
    lacking = "base" if all(case.device_samples_us for case in head) else "head"
    if not each:
        note = f"{lacking} has no device time; use --metric call"
        return CaseComparison(match.id, "inconclusive", note=note, metric="device")
    gravest = min(each, key=lambda one: (_GRAVEST_FIRST.index(one.verdict), not one.suspect))
    if len(each) > 1:
        return replace(gravest, metrics=each)
    if judging.metric == "both" and any(case.device_samples_us for case in base + head):
        note = f"{lacking} has no device time, so only calls are judged"
        return replace(gravest, note="; ".join(filter(None, [gravest.note, note])))
    return gravest


def _what_would_settle(estimate: Estimate, tolerance: float) -> str:
    if estimate.is_paired:
        return "more pairs may settle it: name it with --case, and raise --processes"
    if estimate.processes < ENOUGH_PROCESSES:
        return f"too few processes; use --processes {ENOUGH_PROCESSES} or more on both sides"
    # More processes in one run would share that run's offset.
    advice = "to settle it, use --confirm, or compare folders of several runs"
    if estimate.corrected and abs(estimate.corrected / estimate.ratio - 1) > tolerance:
        return f"the machine's speed or load differed between the runs; {advice}"
    return advice


def _caveats(match: Match, is_paired: bool) -> list[Note]:
    base, head = (
        [note for case in side for note in case.caveats] for side in (match.base, match.head)
    )
    shared = {note.kind for note in base} & {note.kind for note in head}
    return distinct(
        note if note.kind in shared else replace(note, side=side)
        for side, notes in (("base", base), ("head", head))
        for note in notes
        # In pairs, the noise of one side alone cancels in the ratio.
        if not (is_paired and note.kind in NOISE_KINDS)
    )


def _with_common_slowdown(cases: list[CaseComparison]) -> list[CaseComparison]:
    """If every case is slower, a smaller slowdown makes them suspects than would one alone."""
    judged = [case for case in cases if case.corrected_ratio and not case.calls]
    if len(judged) < _FEWEST_TO_AGREE:
        return cases
    margin = max(_LEAST_COMMON_MARGIN, _MARGIN_OF_ONE_CASE / math.sqrt(len(judged)))
    if any((case.corrected_ratio or 0) <= 1 + (case.tolerance or 0) + margin for case in judged):
        return cases
    return [
        replace(case, suspect=bool(case.corrected_ratio) and case.verdict == "inconclusive")
        for case in cases
    ]


def _without_a_ratio(match: Match) -> CaseComparison | None:
    base, head = match.base, match.head
    untimed = CaseComparison(match.id, "failed", base_us=pooled_us(base), head_us=pooled_us(head))
    for case in head:
        if case.status == "failed":
            return replace(untimed, note=f"head: {case.reason}")
    if not (base and head):
        side = "base" if head else "head"
        note = "head did not measure it" if base else None
        if match.declined:
            note = f"{side} could not run it: {match.declined[0].reason}"
        return replace(untimed, verdict="new" if head else "missing", note=note)
    if all(case.status == "failed" for case in base):
        return replace(untimed, verdict="fixed", note=f"head is verified; base: {base[0].reason}")
    if any(case.simulated for case in (*base, *head)):
        note = "an interpreter's times are meaningless; run it on a GPU"
        return CaseComparison(match.id, "inconclusive", note=note)
    return None


def pooled_us(cases: Sequence[Case]) -> float | None:
    medians = process_medians(*cases)
    return geometric_mean(medians) if medians else None


def operators_of(base: Sequence[Case], head: Sequence[Case]) -> list[Operator]:
    """Added up over the cases, with the largest change first. Empty unless all were profiled."""
    before, after = (summed_operators((case, 1) for case in side) for side in (base, head))
    operators = [Operator(name, before.get(name), after.get(name)) for name in before | after]
    return sorted(operators, key=lambda each: -abs(each.change_us)) if before and after else []
