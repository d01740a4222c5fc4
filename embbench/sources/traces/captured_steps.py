"""A capture has the sizes of every step, and the ids of some. This fills in the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from embbench.errors import UserError
from embbench.sources.traces.batch_checks import UnpackedBatch
from embbench.sources.traces.capture_meta import CALLS_KEY, SIZES_KEY, CaptureMeta
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.draws import Floats, Ints
from embbench.workload.spec import MAX_INDICES
from embbench.workload.steps import StepSizes, StepWork, check_steps

_MOST_UNLIKE = 1.25  # a step stands for another only if their work is within this factor
_DAMAGED = "the capture is damaged: its sizes are not as embbench writes them"


def stored_calls(arrays: Mapping[str, np.ndarray]) -> Ints:
    calls = _joined(arrays, CALLS_KEY)
    if calls.shape[1:] != (2,) or calls.min(initial=0) < 0 or calls.max(initial=0) > MAX_INDICES:
        raise UserError(_DAMAGED)
    return calls.astype(np.int64)


def _joined(arrays: Mapping[str, np.ndarray], prefix: str) -> np.ndarray:
    parts = [arrays[key] for key in arrays if str(key).startswith(prefix)]
    if not parts or any(part.dtype.kind not in "iu" or part.ndim < 2 for part in parts):
        raise UserError(_DAMAGED)
    if parts[0].ndim == 3:
        check_steps(sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts)


def stored_job(
    arrays: Mapping[str, np.ndarray], kept: Mapping[int, UnpackedBatch], meta: CaptureMeta
) -> StepSizes:
    """Where the ids were not kept, a call's lookups are shared out by each feature's bag size."""
    numbers, counts = stored_calls(arrays).T
    job = StepSizes.checked(_joined(arrays, SIZES_KEY), numbers)
    if not (np.array_equal(job.numbers, numbers) and meta.job and numbers[-1] < meta.job.steps):
        raise UserError(_DAMAGED)
    real = {}
    for number, batch in kept.items():
        position = job.position_of(number)
        if not np.array_equal(batch.batch_size_per_feature_per_rank, job.sizes[position]):  # type: ignore[arg-type]
            raise UserError(_DAMAGED)
        has_weights = bool(meta.fields.get("weighted")) and not meta.statistics_only
        if (batch.per_sample_weights is not None) != has_weights:
            raise UserError("the capture is damaged: its weights do not agree with its meta")
        if len(batch.indices) > counts[position]:
            raise UserError(_DAMAGED)
        real[position] = on_host(batch).lookups_by_cell()
    bag_sizes, share_looked_up = np.ones(job.sizes.shape[1]), 1.0
    if real:
        bags = job.sizes[list(real)].sum(axis=(0, 2))
        real_lookups = np.sum(list(real.values()), axis=(0, 2))
        overall = real_lookups.sum() / bags.sum() or 1.0
        bag_sizes = np.where(bags, real_lookups / np.maximum(bags, 1), overall)
        # Pruned ids, and ids beyond the last offset, are passed but not looked up.
        share_looked_up = min(1.0, (real_lookups.sum() + 1) / (counts[list(real)].sum() + 1))
    lookups = np.empty_like(job.sizes)
    for position, (sizes, count) in enumerate(zip(job.sizes, counts, strict=True)):
        weights = sizes * bag_sizes[:, None]
        total = round(count * share_looked_up)
        lookups[position] = _shared_out(total, weights if weights.any() else sizes)
    for position, cells in real.items():
        lookups[position] = cells
    return replace(job, lookups=lookups, by_owner=counts[:, None])


def _shared_out(total: int, weights: Floats | Ints) -> Ints:
    """Whole numbers in proportion to the weights, which add up to the total."""
    running = weights.cumsum()
    if not running.size or not running[-1]:
        return np.zeros(weights.shape, dtype=np.int64)
    shares: Ints = np.rint(running * (total / running[-1])).astype(np.int64)
    shares[1:] -= shares[:-1].copy()
    return shares.reshape(weights.shape)


def on_host(batch: UnpackedBatch) -> HostBatch:
    return HostBatch(
        batch.batch_size_per_feature_per_rank,  # type: ignore[arg-type]  # a capture has one
        batch.offsets,
        batch.indices,  # type: ignore[arg-type]  # which may be int32
        batch.per_sample_weights,
    )


def at_steps(numbers: Ints, job: StepSizes, by_step: Ints) -> Ints:
    """A row of `by_step` for each of these steps, with zeros where the job made no call."""
    rows = np.zeros((len(numbers), *by_step.shape[1:]), dtype=np.int64)
    rows[np.isin(numbers, job.numbers)] = by_step[np.isin(job.numbers, numbers)]
    return rows


def step_of_job(modules: Sequence[tuple[int, Ints]], step: int | str, complete: int = 0) -> int:
    """The number of the step that --step names, by the lookups of all the calls of each rank.

    Each module has its rank, and a row for each call: its step, its lookups and its bags. If
    `complete` is given, only so many steps count.
    """
    numbers = np.unique(np.concatenate([calls[:, 0] for _, calls in modules]))
    if complete:
        numbers = numbers[numbers < complete]
    ranks = sorted({rank for rank, _ in modules})
    lookups, bags = np.zeros((2, len(numbers), 1, len(ranks)), dtype=np.int64)
    for rank, all_calls in modules:
        calls = all_calls[np.isin(all_calls[:, 0], numbers)]
        cells = np.searchsorted(numbers, calls[:, 0]), 0, ranks.index(rank)
        lookups[cells] += calls[:, 1]
        bags[cells] += calls[:, 2]
    (position,) = StepWork(StepSizes(bags, numbers, lookups)).to_time(step, takes_all=False)
    return int(numbers[position])


def stand_ins(work: StepWork, wanted: list[int], kept: list[int]) -> list[int]:
    """For each wanted position, the kept step that is nearest in work, unless none is near."""
    if not kept:
        return wanted
    log_work = np.log1p(work.totals)
    chosen = set()
    for position in wanted:
        distances = abs(log_work[kept] - log_work[position])
        is_near = position not in kept and distances.min() <= np.log(_MOST_UNLIKE)
        chosen.add(kept[distances.argmin()] if is_near else position)
    return sorted(chosen)


def borrowed_batch(job: StepSizes, number: int, kept: Mapping[int, UnpackedBatch]) -> UnpackedBatch:
    """That step's matrix and lookups, filled with the bags and ids of the nearest kept steps."""
    position = job.position_of(number)
    assert job.lookups is not None
    matrix, lookups = job.sizes[position], job.lookups[position]
    lenders = [on_host(kept[other]) for other in sorted(kept, key=lambda n: abs(n - number))]
    lengths, ids, weights = [], [], []
    for feature, (sizes, counts) in enumerate(zip(matrix, lookups, strict=True)):
        bags, count = int(sizes.sum()), int(counts.sum())
        near = _enough_lenders(lenders, feature, count)
        usual = _repeated([np.diff(batch.offsets_of(feature)) for batch in near], bags)
        for own, own_count in zip(np.split(usual, sizes.cumsum()[:-1]), counts, strict=True):
            lengths.append(_shared_out(own_count, own if own.any() else own + 1))
        ids.append(_repeated([batch.indices[batch.span_of(feature)] for batch in near], count))
        own_weights = [
            batch.weights[batch.span_of(feature)] for batch in near if batch.weights is not None
        ]
        weights.append(_repeated(own_weights, count).astype(np.float32))
    is_weighted = bool(lenders) and lenders[0].weights is not None
    return UnpackedBatch(
        np.concatenate(ids),
        starts_of(np.concatenate(lengths)),
        np.concatenate(weights) if is_weighted else None,
        matrix,
    )


def _enough_lenders(lenders: list[HostBatch], feature: int, lookups: int) -> list[HostBatch]:
    for used, batch in enumerate(lenders, 1):
        lookups -= batch.index_starts[feature + 1] - batch.index_starts[feature]
        if lookups <= 0:
            return lenders[:used]
    return lenders


def _repeated(parts: list[np.ndarray], count: int) -> np.ndarray:
    """The first `count` values, starting over if there are too few. Zeros if there are none."""
    return np.resize(np.concatenate(parts) if parts else np.zeros(0, dtype=np.int64), count)
