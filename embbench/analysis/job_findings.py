"""What stands out in a workload's params: the features to look at first, and the sentences."""

from collections.abc import Collection, Iterator, Sequence

from embbench.lists import listed
from embbench.units import counted, figure, percent, times
from embbench.workload.summary import Drift, Params, Stats, VbeSaving, WorstStep

_NAMED_DRIFTS = 2
_NOTABLE_SHARE = 0.1  # of the worst step's excess. A feature that rose less does not explain it
_NOTABLE_DUPLICATION = 1.1  # short bags repeat a little by chance
_STEPS_THAT_TELL = 10  # with fewer, even a steady rise or an unbroken lead can be chance


def variation(stats: Stats | None) -> float:
    return (stats.std or 0) / stats.mean if stats and stats.mean else 0.0


def notable_features(params: Params, most: int) -> list[int]:
    """Of a job: those that a finding names, those that vary most, and the largest of the rest.

    Of one matrix: the largest of those that vary and then of the rest, in the matrix's order.
    """
    named = {drift.feature for drift in params.drifting[: most // 2]}
    if params.worst and _rise(params.worst) > 0:
        named.add(params.worst.feature)

    def interest(number: int) -> tuple[bool, float, float]:
        feature = params.per_feature[number]
        varies = max(variation(feature.batch_size), variation(feature.lookups))
        work = feature.indices or 0 if params.indices else feature.batch_size.total
        return feature.name in named, varies if params.is_job else varies > 0, work

    ranked = sorted(range(params.features), key=interest, reverse=True)[:most]
    return ranked if params.is_job else sorted(ranked)


def what_is_withheld(every: Collection[Params]) -> Iterator[str]:
    if any(params.is_job and params.worst is None for params in every):
        yield "Part of the model is missing, so it has no worst step or busiest rank."


def findings(params: Params) -> Iterator[str]:
    if params.worst:
        yield _worst_step(params, params.worst)
    if params.drifting:
        changes = list(map(_drift, params.drifting[:_NAMED_DRIFTS]))
        if others := len(params.drifting) - len(changes):
            changes.append(counted(others, "other feature drifts", "other features drift"))
        where = " and in the mean rank's batch" * (params.ranks > 1)
        yield f"Over the job{where}, {listed(changes)}."
    if params.busiest_rank is not None:
        yield (
            f"Rank {params.busiest_rank}'s own batch has the most {params.work} in "
            f"{params.per_rank[params.busiest_rank].busiest_in:,} of {params.steps:,} steps."
        )
    if len(params.per_owner) > 1:
        yield _busiest_owner(params)


def lesser_findings(params: Params) -> Iterator[str]:
    """What is not worth saying of each of many workloads."""
    yield from largest_saving(params.vbe_savings)
    if params.is_job and params.drift_steps is not None and not params.drifting:
        measures = "batch size or lookups" if params.lookups else "batch size"
        if params.drift_steps >= _STEPS_THAT_TELL:
            yield (
                f"No feature drifts in {measures} by more than chance can explain in "
                f"{params.drift_steps:,} steps."
            )
        else:
            lacks_ids = (params.steps or 0) >= _STEPS_THAT_TELL  # its batch sizes were judged
            what = "lookups grow or shrink" if lacks_ids else "a feature grows or shrinks"
            steps = "steps" if params.drift_steps == params.steps else "steps with ids"
            yield (
                f"Cannot tell whether {what}: that takes {_STEPS_THAT_TELL} {steps}, not "
                f"{params.drift_steps}."
            )


def largest_saving(savings: Sequence[VbeSaving]) -> Iterator[str]:
    if savings and (first := savings[0]).duplication >= _NOTABLE_DUPLICATION:
        yield (
            f"VBE would save {sum(each.saved_lookups for each in savings):,} lookups in a step on "
            f"repeated bags, {first.saved_lookups:,} of them in feature {first.feature}."
        )


def _rise(worst: WorstStep) -> int:
    return int(worst.feature_work - worst.usual_feature_work)


def _worst_step(params: Params, worst: WorstStep) -> str:
    unit, work, typical_work = params.work, worst.work, worst.typical_work
    # A call that is seldom made may have no part in its model's typical step.
    typical = f"step {params.typical_step}" + ", the typical one" * (params.frequency == 1)
    batch = "the mean rank's batch" if worst.rank is None else f"rank {worst.rank}'s batch"
    who, ranks = f"{batch} has", params.ranks
    if params.per_owner:  # then the ranks that hold the tables decide which step is the worst
        owner = max(params.per_owner, key=lambda load: load.in_worst_step)
        who, ranks = f"rank {owner.rank}'s tables serve", len(params.per_owner)
        work = owner.in_worst_step
        typical_work = max(load.in_typical_step for load in params.per_owner)
    if work <= typical_work:
        return f"No step is worse than {typical}."
    who, against = (who, "against at most") if ranks > 1 else ("it has", "against")
    sentence = (
        f"Step {params.worst_step} is the worst of {params.steps:,}: {who} {work:,.0f} {unit}, "
        f"{against} {typical_work:,.0f} in {typical}."
    )
    rise = _rise(worst) * (params.ranks if worst.rank is None else 1)
    if params.features == 1 or rise < _NOTABLE_SHARE * (work - typical_work):
        return sentence
    # A single column may be the sum of all ranks' batches, or any one rank's.
    subject = f"In {batch}, feature" if params.ranks > 1 else "Feature"
    return (
        f"{sentence} {subject} {worst.feature} rose most, from its usual "
        f"{worst.usual_feature_work:,.0f} {unit} to {worst.feature_work:,.0f}."
    )


def _drift(drift: Drift) -> str:
    verb = "grows" if drift.after > drift.before else "shrinks"
    unit = "lookups" if drift.measure == "lookups" else "bags"
    return f"{drift.feature} {verb} from {figure(drift.before)} {unit} to {figure(drift.after)}"


def _busiest_owner(params: Params) -> str:
    owners = params.per_owner
    busiest = max(owners, key=lambda load: load.lookups)
    when = f"Over all {params.steps:,} steps" if params.is_job else f"In step {params.typical_step}"
    if all(load.lookups == busiest.lookups for load in owners):
        return f"{when}, each rank's tables serve the same number of lookups."
    mean = sum(load.lookups for load in owners) / len(owners)
    return (
        f"{when}, rank {busiest.rank}'s tables serve the most lookups, "
        f"{times(busiest.lookups / mean)} the mean of {len(owners):,} ranks."
    )


def unevenness(params: Params) -> Iterator[str]:
    if params.padding_waste:
        waste = percent(params.padding_waste)
        yield f"Padded to one batch size, {waste} of the bags would be empty."
    if round(params.rank_imbalance, 2) > 1:
        yield f"The largest rank has {times(params.rank_imbalance)} the mean rank's bags."
