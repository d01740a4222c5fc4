"""A workload's params, taken one feature at a time and without its tables.

They include how a job's sizes change over its steps: drift, the worst step and the busiest rank.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from statistics import NormalDist
from typing import Any

import numpy as np

from embbench.notes import InputNote, missing_parts
from embbench.params.stats import (
    moments_by_row,
    pooled,
    size_stats,
    stats_by_feature,
    stats_of,
    stats_of_each,
)
from embbench.workload.batches import FeatureInput
from embbench.workload.byte_counts import table_bytes
from embbench.workload.draws import Ints, Skew, count_unique, expected_rows, fit_exponent, rounded
from embbench.workload.inputs import batches_of, draw_matrices, steps_of, stored_batches
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes, StepWork
from embbench.workload.summary import (
    HOTTEST_ROWS,
    Drift,
    FeatureParams,
    Measure,
    OwnerLoad,
    Params,
    RankParams,
    Sizes,
    Stats,
    WorstStep,
    distance_between,
)

_MOST_LISTED_STEPS = 1000  # in `per_batch`, so that the JSON of a long job stays small
_SAMPLED = 2**16  # lookups, which give a share to within about 0.004

_ERROR_RATE = 0.01  # of naming any of several ranks that are alike, or of steady features
# A rank is named only if it is the busiest this many times as often as its share. In a long job a
# much smaller excess is beyond chance, and does not matter.
_TIMES_ITS_SHARE = 1.5
_NOTABLE_DRIFT = 1.1
_FEWEST_STEPS, _SHORT_WINDOW = 4, 5
_DEGREES_PER_JUMP = 0.6  # under 1, since neighbouring jumps share a step
# Normal noise has a std of 1.08 times its mean jump, without the largest few jumps.
# A median is 1.25 times as noisy as a mean, and a difference of two is sqrt(2) times as noisy.
_NOISE_OF_TWO_MEDIANS = 1.08 * 1.25 * math.sqrt(2)
_EVEN_SHARES = (InputNote.FIXED_BATCH_SPLIT, InputNote.RANKS_EVEN)


def report_params(workload: Workload, typical: Ints, inputs: Iterable[FeatureInput]) -> Params:
    """The sizes of every step, and the bags and ids of the typical one.

    `typical` is that step's matrix, and `inputs` are its features.
    """
    params = _of_sizes(workload, typical)
    features = list(map(_with_its_ids, params.per_feature, inputs))
    counted = _with_features(params, features)
    kept = workload.job and workload.job.kept
    if not kept or workload.typical_step in kept:
        return counted
    # Only the step's total is known, so each feature's bags are like those of a similar step.
    stored = stored_batches(workload)
    assert stored
    nearest = StepWork(stored.steps).most_like(workload.typical_step, kept)
    for number, real in enumerate(batches_of(workload).features(nearest)):
        shared = features[number]
        if len(real.lengths) and shared.indices:
            bags = stats_of(np.resize(real.lengths, typical[number].sum()))
            features[number] = replace(
                shared,
                bag_size=bags,
                indices=bags.total,
                unique_rows=round((shared.unique_rows or 0) * min(1, bags.total / shared.indices)),
                lookups=shared.lookups and replace(shared.lookups, total=bags.total),
            )
    return _with_features(params, features, counted.indices)


def _with_its_ids(feature: FeatureParams, inputs: FeatureInput) -> FeatureParams:
    bags, rows, chunks = stats_of(inputs.lengths), feature.rows or 0, iter(inputs.index_chunks)
    feature = replace(feature, bag_size=bags, indices=bags.total, unique_rows=0)
    if not bags.total:
        return feature
    # The hottest rows are sampled in the first chunk: drawn chunks are alike, and a real batch is
    # one chunk.
    sample = first = next(chunks)
    if len(first) > _SAMPLED:  # at random, since a stride could hit one place in every bag
        golden_steps = np.arange(_SAMPLED) * 0.6180339887498949 % 1
        sample = first[(golden_steps * len(first)).astype(np.int64)]
    counts = np.sort(np.unique(sample, return_counts=True)[1])[::-1][:HOTTEST_ROWS]
    shares = [round(count / len(sample), 6) for count in counts.tolist()]
    unique = count_unique(chain([first], chunks), bags.total, rows)
    return replace(
        feature,
        unique_rows=unique,
        zipf=fit_exponent(rows, bags.total, unique),
        hottest_share=min(1.0, round(sum(shares), 4)) if shares else None,
        hottest_rows=shares,
    )


def _with_features(
    params: Params, features: list[FeatureParams], lookups: int | None = None
) -> Params:
    """`lookups` are the step's, if they are known better than its features' are."""
    bags = [feature.batch_size.total for feature in features]
    overall = pooled([feature.bag_size for feature in features if feature.bag_size], bags)
    overall = replace(overall, total=lookups or overall.total)
    return replace(params, per_feature=features, bag_size=overall, indices=overall.total)


def expected_params(workload: Workload) -> Params:
    """What a draw would give on average, for a whole model, whose batch is too large to draw."""
    params, features = _of_sizes(workload, draw_matrices(workload)[0]), []
    for number, feature in enumerate(params.per_feature):
        mean, zipf = workload.bag_size[number], workload.zipf[number]
        lookups = round(mean * feature.batch_size.total)
        std = max(workload.bag_std[number], math.sqrt(mean % 1 * (1 - mean % 1)))  # of rounding
        bags = Stats(mean, std, math.floor(mean), math.ceil(mean), lookups)
        unique = round(expected_rows(Skew(workload.rows[feature.table], zipf), lookups))
        features.append(
            replace(feature, bag_size=bags, indices=lookups, unique_rows=unique, zipf=zipf)
        )
    return _with_features(params, features)


def known_params(workload: Workload) -> Params:
    """Of a source of sizes alone, without any figure that rests on what the workload assumes."""
    job = steps_of(workload)
    position = job.position_of(workload.typical_step)
    params = _of_sizes(workload, job.sizes[position])
    unknown: dict[str, Any] = {name: None for name in ("rows", "dim") if name in workload.assumed}
    features = [replace(feature, **unknown) for feature in params.per_feature]
    if unknown:
        params = replace(params, table_bytes=None)
    if "bag_size" in workload.assumed:
        return replace(params, per_feature=features)
    bags = job.sizes[position].sum(axis=1)
    lookups = bags * workload.bag_size if job.lookups is None else job.lookups[position].sum(axis=1)

    def counted(record: Any, count: int) -> Any:
        mean = count / max(1, record.batch_size.total)
        return replace(record, bag_size=Stats(mean, None, None, None, count), indices=count)

    counts = list(map(round, lookups.tolist()))
    described: Params = counted(params, sum(counts))
    return replace(described, per_feature=list(map(counted, features, counts)))


def _of_sizes(workload: Workload, typical: Ints) -> Params:
    job = steps_of(workload)
    sizes, work = size_stats(job.sizes, typical), StepWork(job, workload.bag_size)
    by_size = _drifts(job.sizes)
    features = [
        FeatureParams(
            workload.feature_name(feature),
            table,
            workload.rows[table],
            workload.dim[table],
            sizes.per_feature[feature],
            table_name=workload.table_names[table] if workload.table_names else None,
            drift=by_size[feature],
        )
        for feature, table in enumerate(workload.feature_tables)
    ]
    per_batch = stats_of_each(job.sizes) if len(job) <= _MOST_LISTED_STEPS else []
    # A run may time other steps in place of the typical one, and then describes theirs.
    step = workload.typical_step
    position = job.position_of(step) if step in job.numbers else work.typical()
    params = Params(
        features=workload.features,
        tables=workload.tables,
        ranks=workload.ranks,
        batch_size_per_feature_per_rank=typical.tolist(),
        batch_size=sizes.overall,
        per_feature=features,
        per_rank=list(map(RankParams, sizes.per_rank)),
        per_batch=list(map(Sizes, per_batch)) * (1 if workload.job else workload.batches),
        bag_size=None,
        indices=None,
        padding_waste=sizes.padding_waste,
        rank_imbalance=sizes.rank_imbalance,
        table_bytes=table_bytes(workload),
        steps=len(job),
        typical_step=int(job.numbers[position]),
        work=work.unit,
        drift_steps=len(job),
        frequency=workload.part.frequency,
    )
    params = _with_lookups_and_drifts(params, workload, job, position)
    if missing_parts(workload.notes):
        return params
    params = replace(params, worst_step=int(job.numbers[work.worst()]))
    if len(job) == 1:
        return params
    # Where the ranks got even shares of a sum, only rounding would set one apart.
    tells_ranks = not any(kind.is_among(workload.notes) for kind in _EVEN_SHARES)
    params = replace(params, worst=worst_step(workload, work, position, tells_ranks))
    if not tells_ranks:
        return params
    times = _times_busiest(work)
    per_rank = list(map(RankParams, sizes.per_rank, times))
    return replace(params, per_rank=per_rank, busiest_rank=_often_busiest(times, len(job)))


def _with_lookups_and_drifts(
    params: Params, workload: Workload, job: StepSizes, typical: int
) -> Params:
    clear = list(clear_drifts(workload, job.sizes, "batch size"))
    counted = job.counted()
    if job.lookups is not None and counted.lookups is not None and len(counted):
        clear += clear_drifts(workload, counted.lookups, "lookups")
        overall, per_feature = stats_by_feature(_in_all_steps(job, counted), job.lookups[typical])
        each = zip(params.per_feature, per_feature, _lookups_drifts(job, counted), strict=True)
        features = [
            replace(known, lookups=stats, lookups_drift=drift) for known, stats, drift in each
        ]
        if len(counted) < len(job):  # the calls' totals are known in every step
            overall, _ = stats_by_feature(job.lookups, job.lookups[typical])
        params = replace(params, lookups=overall, per_feature=features, drift_steps=len(counted))
    furthest: dict[str, Drift] = {}
    for drift in sorted(clear, key=lambda drift: -distance_between(drift.before, drift.after)):
        furthest.setdefault(drift.feature, drift)
    return replace(params, drifting=list(furthest.values()))


def _in_all_steps(job: StepSizes, counted: StepSizes) -> Ints:
    """The lookups. A step that was not counted gets the bag sizes of the last one in a fair sample.
    One mean for all those steps would hide how the bags vary.

    A capture counts every Nth step and also the largest ones, which are no fair sample.
    """
    assert counted.lookups is not None
    if len(counted) == len(job):
        return counted.lookups
    made, kept, fair = np.array(job.made_in()), counted.numbers, counted
    for stride in kept[kept > 0]:
        if np.isin(made[made % stride == 0], kept).all():
            fair = counted.of_steps(kept[kept % stride == 0])
            break
    assert fair.lookups is not None
    bags = fair.sizes.sum(axis=2)
    means = np.where(bags, fair.lookups.sum(axis=2) / np.maximum(bags, 1), fair.bag_sizes())
    last = (fair.numbers.searchsorted(job.numbers, side="right") - 1).clip(min=0)
    lookups = rounded(job.sizes * means[last, :, None])
    lookups[job.numbers.searchsorted(kept)] = counted.lookups
    return lookups


def _means_of_tenths(counts: Ints) -> list[list[float]]:
    """Each feature's, of the first tenth of the steps and of the last."""
    tenth = max(1, len(counts) // 10)
    means: list[list[float]] = np.mean([counts[:tenth], counts[-tenth:]], axis=(1, 3)).T.tolist()
    return means


def _drifts(counts: Ints) -> list[float | None]:
    """Each feature's mean in the last tenth of the steps, over its mean in the first tenth."""
    if len(counts) < 2:
        return [None] * counts.shape[1]
    return [after / before if before else None for before, after in _means_of_tenths(counts)]


def _lookups_drifts(job: StepSizes, counted: StepSizes) -> list[float | None]:
    """The drift of the batch size in all steps, times the bag size's in the `counted` ones."""
    assert counted.lookups is not None
    each = zip(_drifts(counted.lookups), _drifts(counted.sizes), _drifts(job.sizes), strict=True)
    return [
        lookups * (all_bags / bags) if lookups and bags and all_bags else lookups
        for lookups, bags, all_bags in each
    ]


def clear_drifts(workload: Workload, counts: Ints, measure: Measure) -> Iterator[Drift]:
    """Those of a tenth or more that the noise from step to step does not explain.

    The job's two ends are compared by their medians, so a spike neither counts as a drift nor hides
    one. The noise is taken from the jumps between steps, less the usual jump and without the
    largest, so that neither a steady rise nor a sudden one adds to it.
    """
    steps = len(counts)
    if steps < _FEWEST_STEPS:
        return
    totals = counts.sum(axis=2)
    window = max(steps // 10, min(steps // 3, _SHORT_WINDOW))
    change = np.median(totals[-window:], axis=0) - np.median(totals[:window], axis=0)
    jumps = np.diff(totals, axis=0)
    jumps = np.sort(abs(jumps - np.median(jumps, axis=0)), axis=0)[: steps - 2 - steps // 12]
    # A rare feature's jumps are nearly all 0, but a count cannot move by less than 1.
    noise = _NOISE_OF_TWO_MEDIANS * jumps.mean(axis=0).clip(min=1) / math.sqrt(window)
    # A bound on Student's t, since few steps say little about their own noise. The features share
    # the error rate. SciPy has the exact quantile, but this runs in workers, which may lack it.
    degrees = _DEGREES_PER_JUMP * (steps - 2)
    bar = math.sqrt(degrees * ((workload.features / _ERROR_RATE) ** (2 / degrees) - 1))
    for feature, means in enumerate(_means_of_tenths(counts)):
        is_beyond_chance = abs(change[feature]) > bar * noise[feature]
        if is_beyond_chance and max(means) >= _NOTABLE_DRIFT * min(means):
            yield Drift(workload.feature_name(feature), measure, *means)


def worst_step(workload: Workload, work: StepWork, typical: int, tells_ranks: bool) -> WorstStep:
    """`typical` is the typical step's position. Unless the source `tells_ranks` apart, the figures
    are those of the mean rank.
    """
    worst = work.worst()
    rank = int(work.by_rank[worst].argmax())
    ranks = [rank] if tells_ranks else range(workload.ranks)
    by_feature = sum(map(work.by_feature, ranks), np.zeros(1)) / len(ranks)
    by_step = work.by_rank.max(axis=1) if tells_ranks else work.by_rank.mean(axis=1)
    usual = np.median(by_feature, axis=0)
    feature = int((by_feature[worst] - usual).argmax())
    return WorstStep(
        rank if tells_ranks else None,
        float(by_step[worst]),
        float(by_step[typical]),
        workload.feature_name(feature),
        float(by_feature[worst, feature]),
        float(usual[feature]),
        work.steps.sizes[worst].tolist(),
    )


def _times_busiest(work: StepWork) -> list[int]:
    """For each rank, the steps in which it had more work than any other."""
    is_most = work.by_rank == work.by_rank.max(axis=1, keepdims=True)
    counts: list[int] = is_most[is_most.sum(axis=1) == 1].sum(axis=0).tolist()
    return counts


def _often_busiest(times: list[int], steps: int) -> int | None:
    """The rank that is the busiest again and again, by a one-sided binomial test."""
    ranks, most = len(times), max(times)
    if ranks < 2:
        return None
    expected = steps / ranks
    spread = math.sqrt(expected * (1 - 1 / ranks))
    beyond_chance = expected + 0.5 + spread * NormalDist().inv_cdf(1 - _ERROR_RATE / ranks)
    return times.index(most) if most >= max(beyond_chance, _TIMES_ITS_SHARE * expected) else None


def owner_loads(job: StepSizes, params: Params, first_rank: int = 0) -> list[OwnerLoad]:
    assert job.by_owner is not None
    is_typical, is_worst = job.numbers == params.typical_step, job.numbers == params.worst_step
    return [
        OwnerLoad(rank, int(served.sum()), int(served @ is_typical), int(served @ is_worst))
        for rank, served in enumerate(job.by_owner.T, first_rank)
    ]


def columns_by_step(workload: Workload) -> dict[str, np.ndarray]:
    """Figures of each step's matrix, and its work in all and on its busiest rank."""
    job = steps_of(workload)
    cells, work = job.sizes.reshape(len(job), -1), StepWork(job, workload.bag_size)
    return {
        "step": job.numbers,
        **{f"batch_size_{name}": column for name, column in moments_by_row(cells).items()},
        "work": work.by_rank.sum(axis=1),
        "busiest_rank": work.by_rank.argmax(axis=1),
        "busiest_rank_work": work.by_rank.max(axis=1),
    }
