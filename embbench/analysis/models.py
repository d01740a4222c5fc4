"""A model's time: each rank's calls added up, and which rank is the slowest.

The workloads take turns, a process each, so the n-th processes of all the calls form a round. A
rank's total is taken round by round, and a step waits for the rank with the largest total. So where
reports are judged, a whole model is one case, MODEL.slowest-rank.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean, geometric_mean, median

from embbench.analysis.caveats import NOISE_KINDS, SAMPLING_KINDS
from embbench.analysis.times import Metric, by_metric, median_interval, process_medians
from embbench.lists import distinct
from embbench.notes import InputNote, Note, missing_parts
from embbench.report.records import Case, Interval, ModelTimes, OwnerTotal, Report
from embbench.workload.summary import ModelPart, Prediction
from embbench.workload.sweeps import swept_model, swept_name

_FEWEST_RANKS_TO_CORRELATE = 3
_FEWEST_ROUNDS = 3  # that can show a rank to be the slowest
# A lead must be this large. The processes of one case can be off together by a few percent, and the
# ranges of two or three processes often miss each other by chance.
_CLEAR_LEAD = 1.05
_CLEAR_LEAD_OF_FEW = 1.5
_ENOUGH_CONFIDENCE = 0.9  # which five processes reach


@dataclass(frozen=True)
class Call:
    part: ModelPart
    case: Case
    table_bytes: int  # 0 if it looks up again the tables of another call


@dataclass(frozen=True)
class TimedModel:
    """A model's cases of one backend and phase."""

    name: str
    backend: str
    phase: str
    ranks: dict[int, list[Call]]
    missing: list[Note]  # what its source lacks

    @property
    def cases(self) -> list[Case]:
        return [call.case for calls in self.ranks.values() for call in calls]

    @property
    def is_whole(self) -> bool:
        """Whether it has a case for every call, timed or not."""
        ranks = self.ranks.values()
        return not self.missing and all(
            len(calls) == calls[0].part.calls and len(ranks) >= calls[0].part.ranks
            for calls in ranks
        )

    def totals_us(self, rank: int, metric: Metric = "call") -> list[float]:
        """In each round, with a call counted as often as it is made. Empty if one has no time."""
        calls = self.ranks[rank]
        if len(calls) != calls[0].part.calls or not all(call.case.is_timed for call in calls):
            return []
        if InputNote.MISSING_MODULES.is_among(self.missing):
            return []  # which would be too small for the rank that lacks one
        by_call = [
            [call.part.frequency * time for time in process_medians(by_metric(call.case, metric))]
            for call in calls
        ]
        return by_round(sum, by_call)

    def slowest_us(self, metric: Metric = "call") -> list[float]:
        """The largest total in each round. Empty unless the model is whole, and wholly timed."""
        totals = [] if self.missing else [self.totals_us(rank, metric) for rank in self.ranks]
        return by_round(max, totals)

    @property
    def leader(self) -> int:
        """The rank with the largest total, in a model that is wholly timed."""
        return max(self.ranks, key=lambda rank: median(self.totals_us(rank)))

    @property
    def most_table_bytes(self) -> int:
        return max(self.of_rank(rank).table_bytes or 0 for rank in self.ranks)

    def of_rank(self, rank: int) -> OwnerTotal:
        """Its memory is its tables', since each call's peak holds its own process's overhead."""
        calls, times_us = self.ranks[rank], self.totals_us(rank)
        return OwnerTotal(
            rank,
            calls[0].part.calls,
            round(median(times_us), 4) if times_us else None,
            median_interval(times_us),
            _predicted_us(calls[0].part.prediction, self.phase),
            sum(call.table_bytes for call in calls) if times_us else None,
        )

    def times(self) -> ModelTimes:
        times = ModelTimes(self.name, self.backend, self.phase, list(map(self.of_rank, self.ranks)))
        longest_us = self.slowest_us()
        if len(self.ranks) < 2 or not longest_us:
            return times
        leader = self.leader
        times = replace(
            times,
            slowest_rank=leader if contenders(self) == [leader] else None,
            slowest_in=sum(map(operator.ge, self.totals_us(leader), longest_us)),
            rounds=len(longest_us),
        )
        return _with_prediction(times)


def by_round(combine: Callable[..., float], each: Iterable[list[float]]) -> list[float]:
    """Combines the n-th values of all these, for the rounds that they all have."""
    return list(map(combine, zip(*each, strict=False)))


def timed_models(report: Report) -> list[TimedModel]:
    """A rank that a plan leaves without work is left out."""
    calls: dict[tuple[str, str, str], dict[int, list[Call]]] = defaultdict(dict)
    missing = defaultdict[str, list[Note]](list)
    for case in report.cases:
        record = report.workloads[case.workload]
        part = record.in_model
        if part.owner is not None and not InputNote.IDLE_RANK.is_among(record.caveats):
            name = model_name(report, case.workload)
            is_repeated = any(shard.call for shard in part.origins)
            call = Call(part, case, 0 if is_repeated else record.params.table_bytes or 0)
            calls[name, case.backend, case.phase].setdefault(part.owner, []).append(call)
            missing[name] += missing_parts(record.caveats)
    return [
        TimedModel(*key, dict(sorted(ranks.items())), distinct(missing[key[0]]))
        for key, ranks in calls.items()
    ]


def model_times(report: Report) -> list[ModelTimes]:
    is_scaled = any(record.in_model.is_scaled for record in report.workloads.values())
    return [
        replace(model.times(), by_order_only=is_scaled or not report.gpu)
        for model in timed_models(report)
    ]


def models_of_several_calls(report: Report) -> list[TimedModel]:
    """A model of one call says no more than its case."""
    return [model for model in timed_models(report) if model.cases[1:]]


def fullest_phases(models: list[TimedModel]) -> list[TimedModel]:
    """Of each model, and each backend that timed any call: the step or else the last phase, among
    the phases that were wholly timed if there are any.
    """
    models = [model for model in models if any(case.is_timed for case in model.cases)]
    ordered = sorted(models, key=lambda model: (bool(model.slowest_us()), model.phase == "step"))
    fullest = {(model.name, model.backend): model for model in ordered}
    return [model for model in models if model is fullest[model.name, model.backend]]


def model_name(report: Report, workload: str) -> str:
    """Of the model of which the workload is a call, or else the workload's."""
    record = report.workloads[workload]
    return swept_model(record.part, record.swept) if record.part else workload


def call_labels(report: Report) -> dict[str, str]:
    """For tables, by workload: "ebc, row-wise, rank 0". Calls that would share a label also get
    their first table. Reports before 0.4 do not say enough, and have none.
    """
    records = report.workloads
    parts = {
        name: part
        for name, record in records.items()
        if (part := record.in_model).owner is not None and part.origins and part.origins[0].rows
    }
    has_one_model = len({part.model for part in parts.values()}) == 1

    def label(name: str, table: str = "") -> str:
        part, first = parts[name], parts[name].origins[0]
        model = "" if has_one_model else part.model
        words = [model, first.module, first.call, first.sharding, table, f"rank {part.owner}"]
        swept = {field: value for field, value in records[name].swept.items() if field != "owner"}
        return swept_name(", ".join(filter(None, words)), swept)

    uses = Counter(map(label, parts))
    return {
        name: label(name, part.origins[0].table if uses[label(name)] > 1 else "")
        for name, part in parts.items()
    }


def contenders(model: TimedModel) -> list[int]:
    """The ranks that may be the slowest: the one with the largest total, and those that it does not
    clearly lead, round by round.
    """
    ranks, longest_us = [], model.totals_us(model.leader)
    for rank in model.ranks:
        leads = list(map(operator.truediv, longest_us, model.totals_us(rank)))
        interval = median_interval(leads) if len(leads) >= _FEWEST_ROUNDS else None
        if interval is None or interval.low_us <= clear_lead(interval):
            ranks.append(rank)
    return ranks


def clear_lead(*intervals: Interval) -> float:
    """The ratio by which one time must exceed another, beyond these intervals."""
    are_enough = all(interval.confidence >= _ENOUGH_CONFIDENCE for interval in intervals)
    return _CLEAR_LEAD if are_enough else _CLEAR_LEAD_OF_FEW


def _predicted_us(prediction: Prediction | None, phase: str) -> float | None:
    if prediction is None:
        return None
    if prediction.forward_us is None or prediction.backward_us is None:
        return prediction.total_us  # all that an older planner gives
    by_phase = {"forward": prediction.forward_us, "backward": prediction.backward_us}
    return by_phase.get(phase, sum(by_phase.values()))


def _with_prediction(times: ModelTimes) -> ModelTimes:
    ranks = times.ranks
    predicted = [total.predicted_us for total in ranks if total.predicted_us is not None]
    if len(predicted) < len(ranks) or len(set(predicted)) < 2:
        return times
    if predicted.count(max(predicted)) == 1:  # the planner rounds, so ranks often tie
        times = replace(times, predicted_slowest_rank=ranks[predicted.index(max(predicted))].owner)
    measured = [total.median_us for total in ranks]
    if len(ranks) < _FEWEST_RANKS_TO_CORRELATE or len(set(measured)) < 2:
        return times
    from scipy.stats import spearmanr  # slow to import

    return replace(times, rank_correlation=round(float(spearmanr(measured, predicted)[0]), 4))


@dataclass(frozen=True)
class Total(Case):
    """Its one sample for each round is the largest of the ranks' totals. It is never stored, but
    made from the calls when reports are judged.
    """

    calls: list[Case] = field(default_factory=list)
    slowest_calls: list[Case] = field(default_factory=list)  # of the rank with the largest median
    table_bytes: int | None = None  # of the fullest rank


def total_name(model: str) -> str:
    return f"{model}.slowest-rank"


def calls_in(case: Case) -> list[Case]:
    """The cases that were measured for it."""
    return case.calls if isinstance(case, Total) else [case]


def notes_on(case: Case, report: Report) -> list[Note]:
    """Its own and those of its inputs, without those on noise, which an interval shows."""
    of_inputs = (report.workloads[call.workload].caveats for call in calls_in(case))
    return [note for note in chain(case.caveats, *of_inputs) if note.kind not in NOISE_KINDS]


def table_bytes(cases: Sequence[Case]) -> int | None:
    """Of one case in several reports, if it is a model's total."""
    return next((case.table_bytes for case in cases if isinstance(case, Total)), None)


def labels(reports: Iterable[Report]) -> dict[str, str]:
    """For a table, by id: each case that is a call of a model."""
    found = {}
    for report in reports:
        names = call_labels(report)
        for case in report.cases:
            record = report.workloads.get(case.workload)
            if record and record.in_model.owner is not None:
                name = names.get(case.workload)
                found[case.id] = f"{name}, {case.backend} {case.phase}" if name else case.id
    return found


def with_totals(report: Report, fewest_calls: int = 2) -> Report:
    """The totals come first. Beside a model's only call, its total would say the same again."""
    models = (model for model in timed_models(report) if len(model.cases) >= fewest_calls)
    totals = [_total(model) for model in models if model.is_whole]
    return replace(report, cases=[*totals, *report.cases])


def _total(model: TimedModel) -> Total:
    name, calls = total_name(model.name), model.cases
    case_id = f"{name}/{model.backend}/{model.phase}"
    total = Total(case_id, name, model.backend, model.phase, "ok", calls=calls)
    gravest = min(calls, key=lambda call: ("failed", "unsupported", "ok").index(call.status))
    if gravest.status != "ok":
        where = f"{gravest.workload}: " if gravest.status == "failed" else ""
        return replace(total, status=gravest.status, reason=f"{where}{gravest.reason}")
    notes = (note for call in calls for note in call.caveats if note.kind not in SAMPLING_KINDS)
    total = replace(total, caveats=distinct(notes), simulated=calls[0].simulated)
    if not (rounds_us := model.slowest_us()):
        return total
    slowest = model.ranks[model.leader]
    return replace(
        total,
        samples_us=[[time] for time in rounds_us],
        device_samples_us=[[time] for time in model.slowest_us("device")],
        table_bytes=model.most_table_bytes,
        # The machine's speed in a round is what all the calls saw of it.
        probes_us={
            probe: by_round(geometric_mean, (call.probes_us.get(probe, []) for call in calls))
            for probe in calls[0].probes_us
        },
        core_wait_share=by_round(fmean, (call.core_wait_share for call in calls)),
        operators_us=summed_operators((call.case, call.part.frequency) for call in slowest),
        slowest_calls=[call.case for call in slowest],
    )


def summed_operators(calls: Iterable[tuple[Case, float]]) -> dict[str, float]:
    """Added up over cases, each given with how often it counts. Empty unless all were profiled."""
    totals = Counter[str]()
    for case, frequency in calls:
        if not case.operators_us:
            return {}
        totals.update({name: frequency * time for name, time in case.operators_us.items()})
    return dict(totals)
