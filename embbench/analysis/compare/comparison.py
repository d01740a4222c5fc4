"""Judges every case of two sets of reports."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

import numpy as np

from embbench import exits
from embbench.analysis.caveats import NOISE_KINDS, folded, unequal_work
from embbench.analysis.compare.case_comparison import (
    CaseComparison,
    CaseJudge,
    with_common_slowdown,
)
from embbench.analysis.compare.comparable import (
    Side,
    check_commits_run,
    check_comparable,
    compares_plans,
    shared_pairing,
    with_slowest_ranks,
)
from embbench.analysis.compare.differences import Difference, WorkDifference, method_notes
from embbench.analysis.compare.gate import Gate, decide
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.stats.estimates import (
    error_rate_of_each,
    finite_exp,
    log_ratios_of_pairs,
    over_servers,
)
from embbench.analysis.stats.times import by_metric, check_available, metrics_to_judge
from embbench.analysis.summary import without_copies
from embbench.errors import UserError
from embbench.formats import COMPARISON_FORMAT
from embbench.notes.note import Note, sentences
from embbench.notes.results import ComparisonNote
from embbench.report.records import Case, Pairing, Report


@dataclass(frozen=True)
class Unjudged:
    """A case that neither side could run."""

    id: str
    reason: str | None


@dataclass(frozen=True)
class GeometricMean:
    cases: int
    ratio: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Comparison:
    format: str = field(default=COMPARISON_FORMAT, kw_only=True)
    base: str
    head: str
    paired: bool
    cases: list[CaseComparison]
    differences: list[Difference]
    warnings: list[str]
    complete: bool
    gate: Gate
    unjudged: list[Unjudged] = field(default_factory=list)
    geometric_mean: GeometricMean | None = None
    base_commit: str | None = None
    head_commit: str | None = None
    caveats: list[Note] = field(default_factory=list)  # each case has its own as well

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0."""
        return self.gate.exit_code == exits.OK


def compare(base: Side, head: Side, judging: JudgeOptions) -> Comparison:
    base, head = (replace(side, reports=without_copies(side.reports)) for side in (base, head))
    between_sides = check_comparable(base, head, allow_different=judging.allow_different)
    check_available([*base.cases, *head.cases], judging.metric)
    pairing = shared_pairing(base, head)
    is_paired = pairing is not None
    if is_paired:
        check_commits_run([base.pairing, head.pairing])
        if compares_plans([*base.reports, *head.reports]):
            base, head = (
                replace(side, reports=[with_slowest_ranks(side.reports[0])])
                for side in (base, head)
            )
            # Each rank's inputs differ, as they were asked to.
            between_sides = [each for each in between_sides if type(each) is not WorkDifference]
    by_backend = is_paired and all(side.pairing and side.pairing.backend for side in (base, head))
    before, after = _cases_by_key(base, by_backend), _cases_by_key(head, by_backend)
    common = before.keys() & after.keys()
    if not common and not before.keys() & {case.id for case in head.cases}:
        raise UserError(
            f"{base.label} and {head.label} have no case in common; "
            "if a workload was renamed, --name gives it its old name"
        )
    ids = {key: (after.get(key) or before[key])[0].id for key in before | after}
    judging.tolerances.check_all_match(list(ids.values()))

    intervals = sum(
        len(metrics_to_judge(before[key] + after[key], judging.metric)) for key in common
    )
    judge = CaseJudge(judging, intervals, analyses=1, pairs_per_server=None)
    if pairing:
        judge = replace(judge, analyses=pairing.looks, pairs_per_server=pairing.pairs_per_server)
    cases = [judge.compare(before.get(key, []), after.get(key, [])) for key in ids]
    cases = with_common_slowdown(cases)
    if pairing and any(case.verdict == "slower" for case in cases):
        cases = [_noting_early_stop(case, head.reports[0]) for case in cases]
    cases = [
        replace(
            _with_reason(case, base, head),
            caveats=_caveats(before.get(key, []), after.get(key, []), is_paired),
        )
        for key, case in zip(ids, cases, strict=True)
    ]
    sides = {ids[key]: (before[key][0], after[key][0]) for key in common}
    mean = paired_geometric_mean(cases, sides, pairing) if pairing else geometric_mean_of(cases)

    reports = [*base.reports, *head.reports]
    caveats = [*_side_notes(base), *_side_notes(head), *method_notes(reports)]
    caveats += unequal_work(sides.values(), "head/base")
    caveats = list(dict.fromkeys(caveats))
    complete = all(report.complete for report in reports)
    unjudged = {
        case.id: Unjudged(case.id, case.reason)
        for case in (*base.cases, *head.cases)
        if _key(case, by_backend) not in ids
    }
    confirm = None if is_paired else f"embbench compare {_paths(base, head)} --confirm"
    return Comparison(
        base.label,
        head.label,
        is_paired,
        cases,
        between_sides,
        warnings_of(caveats, cases),
        complete,
        decide(cases, confirm=confirm, is_complete=complete, strict=judging.strict),
        list(unjudged.values()),
        mean,
        base.commit,
        head.commit,
        caveats,
    )


def _paths(*sides: Side) -> str:
    """As the shell takes them, with the home folder left for it to expand."""
    return " ".join(
        f"~/{shlex.quote(side.label[2:])}" if side.label[:2] == "~/" else shlex.quote(side.label)
        for side in sides
    )


def warnings_of(caveats: Sequence[Note], cases: Sequence[CaseComparison]) -> list[str]:
    return sentences(caveats) + folded((case.id, note) for case in cases for note in case.caveats)


def _noting_early_stop(case: CaseComparison, head: Report) -> CaseComparison:
    if case.verdict != "inconclusive" or case.high is None or not head.complete:
        return case
    pairs = next(len(measured.samples_us) for measured in head.cases if measured.id == case.id)
    is_undecided = case.high > 1 + (case.tolerance or 0)
    if not is_undecided or pairs >= head.settings.processes:
        return case
    note = "measuring stopped early, as another case is slower, but --case measures it alone"
    return replace(case, note=note)


def _with_reason(case: CaseComparison, base: Side, head: Side) -> CaseComparison:
    if case.verdict in ("missing", "new"):
        name, side = ("head", head) if case.verdict == "missing" else ("base", base)
        reason = side.declined().get(case.id)
        return replace(case, note=f"{name} could not run it: {reason}") if reason else case
    return case


def _key(case: Case, by_backend: bool) -> str:
    return f"{case.workload}/{case.phase}" if by_backend else case.id


def _cases_by_key(side: Side, by_backend: bool) -> dict[str, list[Case]]:
    cases = defaultdict(list)
    for case in side.cases:
        if case.status != "unsupported":
            cases[_key(case, by_backend)].append(case)
    return dict(cases)


def _caveats(base: Sequence[Case], head: Sequence[Case], is_paired: bool) -> list[Note]:
    notes = []
    for side, cases, other in (("base", base, head), ("head", head, base)):
        shared = {note.kind for case in other for note in case.caveats}
        notes += [
            note if note.kind in shared else replace(note, side=side)
            for case in cases
            for note in case.caveats
        ]
    # In pairs, the noise of one side alone cancels in the ratio.
    return [note for note in dict.fromkeys(notes) if not (is_paired and note.kind in NOISE_KINDS)]


def _side_notes(side: Side) -> Iterator[Note]:
    for old, new in side.renamed.items():
        yield ComparisonNote.RENAMED.note(old=old, new=new)
    for report in side.reports:
        yield from (replace(note, text=f"{side.label}: {note.text}") for note in report.caveats)
        yield from (note for record in report.workloads.values() for note in record.caveats)
    if not all(report.complete for report in side.reports):
        yield ComparisonNote.INCOMPLETE.note(side=side.label)
    if len(commits := side.commits - {None}) > 1:
        yield ComparisonNote.SEVERAL_COMMITS.note(side=side.label, commits=len(commits))


def geometric_mean_of(cases: Sequence[CaseComparison]) -> GeometricMean | None:
    """Its ends are the means of the cases' ends, which allows for any correlation."""
    judged = _with_a_ratio(cases)
    if len(judged) < 2:
        return None
    ratio = geometric_mean(case.ratio or 1 for case in judged)
    ends = [(case.low, case.high) for case in judged if case.low and case.high]
    if len(ends) < len(judged):
        return GeometricMean(len(judged), ratio, None, None)
    low, high = map(geometric_mean, zip(*ends, strict=True))
    return GeometricMean(len(judged), ratio, low, high)


def paired_geometric_mean(
    cases: Sequence[CaseComparison], sides: Mapping[str, tuple[Case, Case]], pairing: Pairing
) -> GeometricMean | None:
    """Each server gives a mean over the cases, so their correlation is measured and not assumed.

    `sides` has base and head by case id. Only the pairs that every case took part in count.
    """
    mean = geometric_mean_of(cases)
    if mean is None or mean.low is None:
        return mean
    by_case = [
        log_ratios_of_pairs(*(by_metric(side, case.metric).samples_us for side in sides[case.id]))
        for case in _with_a_ratio(cases)
    ]
    shared = min(map(len, by_case))
    by_pair = np.mean([ratios[:shared] for ratios in by_case], axis=0)
    error_rate = error_rate_of_each(1, pairing.looks)
    noise = over_servers(by_pair, error_rate, pairing.pairs_per_server).noise
    reach = finite_exp(noise)
    return GeometricMean(mean.cases, mean.ratio, mean.ratio / reach, mean.ratio * reach)


def _with_a_ratio(cases: Sequence[CaseComparison]) -> list[CaseComparison]:
    """By call time, where both times were judged."""
    return [(case.metrics or [case])[0] for case in cases if case.ratio]
