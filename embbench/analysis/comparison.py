"""Judges every case of two sets of reports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from embbench.analysis.differences import Difference, differences, method_warnings
from embbench.analysis.estimates import Estimate, Run, paired, unpaired
from embbench.analysis.sequential import (
    ENOUGH_PAIRS,
    ENOUGH_PROCESSES,
    error_rate_of_each,
    interim_analyses,
)
from embbench.analysis.summary import (
    CPU_VBE_NOTE,
    is_faster_on_seen_batches,
    process_medians,
    without_copies,
)
from embbench.analysis.unequal_work import unequal_work_among
from embbench.analysis.verdicts import JudgeOptions, Verdict, judge
from embbench.errors import UserError
from embbench.report.records import Case, Report

_MOST_PROCESSES_ADVISED = 200
_SAID_BY_THE_INTERVAL = ("noisy", "one process")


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


@dataclass(frozen=True)
class Comparison:
    base: str
    head: str
    paired: bool
    cases: list[CaseComparison]
    differences: list[Difference]
    warnings: list[str]
    complete: bool

    @property
    def has_regression(self) -> bool:
        return any(case.verdict in ("slower", "failed", "missing") for case in self.cases)

    @property
    def is_inconclusive(self) -> bool:
        return not self.complete or any(case.verdict == "inconclusive" for case in self.cases)


@dataclass(frozen=True)
class Side:
    label: str
    reports: Sequence[Report]


class StoppingRule:
    """When `ab` may stop measuring a case. It judges as `compare` will, so the two agree."""

    def __init__(self, case_ids: Sequence[str], most_pairs: int, judging: JudgeOptions) -> None:
        judging.tolerances.check_all_match(case_ids)
        self.most_pairs = most_pairs
        self._tolerances = judging.tolerances
        self._analyses = interim_analyses(most_pairs)
        self._error_rate = error_rate_of_each(len(case_ids), len(self._analyses))

    def is_due(self, pairs: int) -> bool:
        return pairs in self._analyses

    def is_decided(self, base: Case | None, head: Case | None) -> bool:
        if base is None or head is None or base.status != "ok" or head.status != "ok":
            return True
        tolerance = self._tolerances.of(head.id)
        judged = compare_case([base], [head], tolerance, self._error_rate, is_paired=True)
        return judged.verdict != "inconclusive"


def compare(base: Side, head: Side, judging: JudgeOptions) -> Comparison:
    base, head = (Side(side.label, without_copies(side.reports)) for side in (base, head))
    found = check_comparable(base, head, allow_different=judging.allow_different)
    analyses = _paired_analyses(base, head)
    is_paired = analyses is not None
    by_backend = is_paired and all(map(_is_backend_side, (base, head)))
    before, after = _cases_by_key(base, by_backend), _cases_by_key(head, by_backend)
    common = before.keys() & after.keys()
    asked_of_head = {case.id for report in head.reports for case in report.cases}
    if not common and not before.keys() & asked_of_head:
        raise UserError(f"{base.label} and {head.label} have no case in common")
    ids = {key: (after.get(key) or before[key])[0].id for key in before | after}
    judging.tolerances.check_all_match(list(ids.values()))
    error_rate = error_rate_of_each(len(common), analyses or 1)
    cases = []
    for key, case_id in ids.items():
        tolerance = judging.tolerances.of(case_id)
        case = compare_case(
            before.get(key, []), after.get(key, []), tolerance, error_rate, is_paired
        )
        cases.append(_with_context(case, base, head))
    complete = all(report.complete for side in (base, head) for report in side.reports)
    warnings = [warning for side in (base, head) for warning in _warnings(side, set(ids.values()))]
    warnings += method_warnings([*base.reports, *head.reports])
    both = [*base.reports[0].cases, *head.reports[0].cases]
    if by_backend and (unequal := unequal_work_among(both, head.reports[0])):
        warnings.append(f"The sides do unequal work: {'; '.join(unequal)}.")
    return Comparison(base.label, head.label, is_paired, cases, found, warnings, complete)


def _is_backend_side(side: Side) -> bool:
    pairing = side.reports[0].pairing
    return pairing is not None and pairing.backend is not None


def _with_context(case: CaseComparison, base: Side, head: Side) -> CaseComparison:
    unused = [
        s.label
        for s in (base, head)
        if (pairing := s.reports[0].pairing) and pairing.checkout_unused
    ]
    if unused and case.verdict in ("slower", "faster", "unchanged", "inconclusive"):
        note = (
            f"nothing was imported from the worktree of {unused[0]}, so that commit was not "
            "measured; "
            "name its kernel with --backend module:Class, or build its library with --build"
        )
        return replace(case, verdict="inconclusive", note=note)
    if case.verdict in ("missing", "new"):
        name, side = ("head", head) if case.verdict == "missing" else ("base", base)
        if reason := _declined(side).get(case.id):
            return replace(case, note=f"{name} could not run it: {reason}")
    return case


def _declined(side: Side) -> dict[str, str | None]:
    return {
        case.id: case.reason
        for one in side.reports
        for case in one.cases
        if case.status == "unsupported"
    }


def check_comparable(base: Side, head: Side, *, allow_different: bool) -> list[Difference]:
    def between(one: Side, other: Side) -> list[Difference]:
        first_with = {name: report for report in reversed(one.reports) for name in report.workloads}
        pairs = {
            (id(known), id(report)): (known, report)
            for report in other.reports
            for known in (
                one.reports[0],
                *(first_with[name] for name in report.workloads if name in first_with),
            )
        }
        return list(dict.fromkeys(found for pair in pairs.values() for found in differences(*pair)))

    for one, other in ((base, base), (head, head), (base, head)):
        found = between(one, other)
        blocking = [str(difference) for difference in found if difference.blocks]
        if blocking and not allow_different:
            who = (
                f"the reports in {one.label}" if one is other else f"{one.label} and {other.label}"
            )
            raise UserError(
                f"{who} are not comparable ({'; '.join(blocking)}). --allow-different judges "
                "them anyway"
            )
    return found


def _paired_analyses(base: Side, head: Side) -> int | None:
    """If the two are the sides of one `ab`, the analyses that it allowed itself."""
    one, other = base.reports[0].pairing, head.reports[0].pairing
    if (
        len(base.reports) == len(head.reports) == 1
        and one
        and other
        and one.session == other.session
    ):
        return one.looks if one.side != other.side else None
    return None


def _cases_by_key(side: Side, by_backend: bool) -> dict[str, list[Case]]:
    cases = defaultdict(list)
    for case in (case for report in side.reports for case in report.cases):
        if case.status != "unsupported":
            cases[f"{case.workload}/{case.phase}" if by_backend else case.id].append(case)
    return dict(cases)


def _warnings(side: Side, judged: set[str]) -> list[str]:
    stored = dict.fromkeys(
        warning for one in side.reports for warning in one.warnings if warning != CPU_VBE_NOTE
    )
    warnings = [f"{side.label}: {warning}" for warning in stored]
    unjudged = {
        reason: case_id for case_id, reason in _declined(side).items() if case_id not in judged
    }
    warnings += [
        f"{side.label} could not run {case_id}, which is not judged: {why}"
        for why, case_id in unjudged.items()
    ]
    cases = [case for report in side.reports for case in report.cases]
    warnings += dict.fromkeys(
        f"{side.label}, {case.id}: {warning}"
        for case in cases
        for warning in case.warnings
        if not warning.startswith(_SAID_BY_THE_INTERVAL)
    )
    if not all(report.complete for report in side.reports):
        warnings.append(
            f"{side.label} is incomplete: its run stopped early, so it lacks cases or processes."
        )
    if (
        len(commits := {one.environment.git.commit for one in side.reports if one.environment.git})
        > 1
    ):
        warnings.append(f"{side.label} pools reports from {len(commits)} different commits.")
    return warnings


def compare_case(
    base: Sequence[Case], head: Sequence[Case], tolerance: float, error_rate: float, is_paired: bool
) -> CaseComparison:
    """One case, from each report of either side that has it."""
    case_id, times = (head or base)[0].id, (_pooled_us(base), _pooled_us(head))
    failures = [
        f"{name}: {case.reason}"
        for name, side in (("head", head), ("base", base))
        for case in side
        if case.status == "failed"
    ]
    if failures or not base or not head:
        verdict: Verdict = "failed" if failures else "missing" if base else "new"
        note = failures[0] if failures else "head did not measure it" if base else None
        return CaseComparison(case_id, verdict, None, None, None, *times, note=note)
    if any(case.simulated for case in (*base, *head)):
        return CaseComparison(
            case_id, "inconclusive", note="an interpreter's times are meaningless; run it on a GPU"
        )
    estimate = (
        paired(base[0], head[0], error_rate)
        if is_paired
        else unpaired(list(map(Run.of, base)), list(map(Run.of, head)), error_rate)
    )
    verdict = judge(estimate, tolerance)
    if verdict in ("faster", "unchanged") and _only_head_caches(base, head):
        note = "head is far slower on an unseen batch, so its time may be that of a cache"
        ends = (estimate.ratio, estimate.low, estimate.high)
        return CaseComparison(case_id, "inconclusive", *ends, *times, tolerance, note)
    note = _what_would_settle(estimate, tolerance, is_paired) if verdict == "inconclusive" else None
    return CaseComparison(
        case_id, verdict, estimate.ratio, estimate.low, estimate.high, *times, tolerance, note
    )


def _only_head_caches(base: Sequence[Case], head: Sequence[Case]) -> bool:
    return all(map(is_faster_on_seen_batches, head)) and not any(
        map(is_faster_on_seen_batches, base)
    )


def _pooled_us(cases: Sequence[Case]) -> float | None:
    medians = [time for case in cases for time in process_medians(case)]
    return geometric_mean(medians) if medians else None


def _what_would_settle(estimate: Estimate, tolerance: float, is_paired: bool) -> str:
    if estimate.low is None:
        return (
            "one process shows nothing of the noise; measure both sides with --processes 5 or more"
        )
    if estimate.processes < (enough := ENOUGH_PAIRS if is_paired else ENOUGH_PROCESSES):
        return (
            f"{estimate.processes} processes show little of the noise; use --processes {enough} "
            "or more"
        )
    in_turns = "" if is_paired else ", or `embbench ab`"
    gap = abs(math.log(estimate.ratio / (1 + tolerance)))
    if estimate.machine_shift and abs(math.log(estimate.machine_shift)) >= gap:
        return (
            f"the machine's own speed moved by {estimate.machine_shift - 1:+.0%}; `embbench ab` "
            "cancels that"
        )
    times = (
        1.5 * (estimate.noise / gap) ** 2 if gap else math.inf
    )  # with room for the estimate to move
    if times * estimate.processes > _MOST_PROCESSES_ADVISED:
        return (
            "too near the tolerance for this much noise; use another --tolerance or a quieter "
            f"machine{in_turns}"
        )
    if is_paired:
        return (
            f"about --processes {math.ceil(max(times, 1.5) * estimate.processes)} should settle it"
        )
    # More processes in one run would share that run's variance.
    return (
        f"about {max(2, math.ceil(times))} times as many runs a side, pooled in folders, should "
        f"settle it{in_turns}"
    )
