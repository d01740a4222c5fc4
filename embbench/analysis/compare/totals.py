"""A whole model as one case, MODEL.slowest-rank, since a step waits for its slowest rank."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, geometric_mean, median

from embbench.analysis.caveats import NOISE_KINDS
from embbench.analysis.models import TimedModel, by_round, call_labels, timed_models
from embbench.lists import distinct
from embbench.notes import CaseNote
from embbench.report.records import Case, Report

_OF_ONE_CALL = {*NOISE_KINDS, CaseNote.DRIFT.kind}  # whose figures are not the total's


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
    notes = (note for call in calls for note in call.caveats if note.kind not in _OF_ONE_CALL)
    total = replace(total, caveats=distinct(notes), simulated=calls[0].simulated)
    if not (rounds_us := model.slowest_us()):
        return total

    slowest = model.ranks[max(model.ranks, key=lambda rank: median(model.totals_us(rank)))]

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
