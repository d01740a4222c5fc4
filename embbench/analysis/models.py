"""A total for each rank of a model, and which rank is slowest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from embbench.analysis.stats.times import median_interval, process_medians
from embbench.report.records import Case, ModelTimes, OwnerTotal, Report
from embbench.workload.summary import ModelPart, Prediction
from embbench.workload.sweeps import swept_model

_FEWEST_RANKS_TO_CORRELATE = 3
_BY_CHANCE = 1 / 16  # as often as the interval of five processes misses

_Calls = list[tuple[ModelPart, Case]]


def model_times(report: Report) -> list[ModelTimes]:
    calls_of: dict[tuple[str, str, str], dict[int, _Calls]] = defaultdict(lambda: defaultdict(list))
    for case in report.cases:
        record = report.workloads[case.workload]
        if (part := record.part) and part.owner is not None:
            model = swept_model(part, record.swept)
            calls_of[model, case.backend, case.phase][part.owner].append((part, case))
    is_on_gpu = report.environment.hardware.gpu is not None
    return [_model(*key, by_owner, is_on_gpu) for key, by_owner in calls_of.items()]


def _model(
    model: str, backend: str, phase: str, by_owner: dict[int, _Calls], is_on_gpu: bool
) -> ModelTimes:
    rounds_us = {owner: _total_of_each_round(by_owner[owner]) for owner in sorted(by_owner)}
    totals = []
    for owner, times_us in rounds_us.items():
        part = by_owner[owner][0][0]
        median_us = round(median(times_us), 4) if times_us else None
        predicted_us = _predicted_us(part.prediction, phase)
        totals.append(
            OwnerTotal(owner, part.calls, median_us, median_interval(times_us), predicted_us)
        )
    is_scaled = any(part.is_scaled for calls in by_owner.values() for part, _ in calls)
    times = ModelTimes(model, backend, phase, totals, by_order_only=is_scaled or not is_on_gpu)
    timed = [total for total in totals if total.median_us]
    if len(timed) < 2:
        return times

    slowest = max(timed, key=lambda total: total.median_us or 0).owner
    rounds = list(zip(*(rounds_us[total.owner] for total in timed), strict=False))
    slowest_in = sum(
        its_us >= max(all_us) for its_us, all_us in zip(rounds_us[slowest], rounds, strict=False)
    )
    times = replace(times, slowest_rank=slowest, slowest_in=slowest_in, rounds=len(rounds))
    return _with_prediction(times, timed)


def _total_of_each_round(calls: _Calls) -> list[float]:
    if len(calls) != calls[0][0].calls or not all(case.is_timed for _, case in calls):
        return []
    return list(map(sum, zip(*(process_medians(case) for _, case in calls), strict=False)))


def _predicted_us(prediction: Prediction | None, phase: str) -> float | None:
    if prediction is None:
        return None
    if prediction.forward_us is None or prediction.backward_us is None:
        return prediction.total_us  # all that an older planner gives
    by_phase = {"forward": prediction.forward_us, "backward": prediction.backward_us}
    return by_phase.get(phase, sum(by_phase.values()))


def _with_prediction(times: ModelTimes, timed: Sequence[OwnerTotal]) -> ModelTimes:
    predicted = [total.predicted_us for total in timed if total.predicted_us is not None]
    if len(predicted) < len(timed) or len(set(predicted)) < 2:
        return times
    if predicted.count(max(predicted)) == 1:  # the planner rounds, so ranks often tie
        times = replace(times, predicted_slowest_rank=timed[predicted.index(max(predicted))].owner)
    measured = [total.median_us for total in timed]
    if len(timed) < _FEWEST_RANKS_TO_CORRELATE or len(set(measured)) < 2:
        return times
    from scipy.stats import spearmanr  # slow to import

    return replace(times, rank_correlation=round(float(spearmanr(measured, predicted)[0]), 4))


def clear_slowest(model: ModelTimes) -> OwnerTotal | None:
    """The slowest rank, if it was so in every round, and equal ranks would seldom show that."""
    ranks = sum(total.median_us is not None for total in model.ranks)
    if model.slowest_rank is None or model.slowest_in != model.rounds:
        return None
    if ranks ** (1 - model.rounds) > _BY_CHANCE:
        return None
    return next(total for total in model.ranks if total.owner == model.slowest_rank)


def over_the_mean(total: OwnerTotal, model: ModelTimes) -> float:
    return (total.median_us or 0) / fmean(rank.median_us for rank in model.ranks if rank.median_us)


def places(times_us: Sequence[float | None]) -> list[int | None]:
    """Each time's place among them, from 1 for the longest. Equal times share a place."""
    return [
        None if time is None else 1 + sum((other or 0) > time for other in times_us)
        for time in times_us
    ]


def headline_phases(models: Sequence[ModelTimes]) -> list[ModelTimes]:
    """For each model and backend, the last phase in which ranks were compared: it has most work."""
    compared = [times for times in models if times.slowest_rank is not None]
    return list({(times.model, times.backend): times for times in compared}.values())
