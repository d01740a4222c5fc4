"""Any workload's batches: drawn, or replayed from its trace."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from embbench.errors import UserError, blaming
from embbench.sources.traces.batch_checks import UnpackedBatch, check_matrix
from embbench.sources.traces.joined_trace import AnyTrace, open_trace
from embbench.workload.batches import (
    FeatureInput,
    HostBatch,
    assemble,
    draw_batches,
    draw_features,
    draw_indices,
    draw_matrices,
    draw_weights,
    sizes_of,
    split_evenly,
)
from embbench.workload.build import Fields
from embbench.workload.draws import Ints
from embbench.workload.sharding import select
from embbench.workload.spec import FIELDS, Workload
from embbench.workload.steps import StepWork
from embbench.workload.values import check_cells

DIVISIONS = {"trace_features", "trace_batch_sizes"}


def load_batches(workload: Workload) -> list[HostBatch]:
    return list(numbered_batches(workload).values())


def numbered_batches(workload: Workload) -> dict[int, HostBatch]:
    """By the number of each one's step. Batches that share a matrix are numbered from 0."""
    if workload.trace is None:
        return dict(zip(_drawn_numbers(workload), draw_batches(workload), strict=True))
    with blaming(workload.trace):
        trace = open_trace(workload.trace, workload.trace_files)
        check_unchanged(trace, workload.trace_sha256)
        options = {name: value for name in FIELDS if (value := getattr(workload, name))}
        return {
            number: _finished(workload, trace, position, batch)
            for position, (number, batch) in enumerate(shaped_batches(trace, options).items())
        }


def _drawn_numbers(workload: Workload) -> Sequence[int]:
    return workload.steps if workload.step_sizes else range(workload.batches)


def typical_number(workload: Workload, batches: Mapping[int, HostBatch]) -> int:
    """The job's typical step if it is among `batches`, and otherwise the most typical of those.

    It is missing where its ids were not kept, or it has no bags in this part of the model.
    """
    if not workload.has_steps:
        return min(batches)
    if workload.typical_step in batches:
        return workload.typical_step
    steps = sizes_of(batches)
    return int(steps.numbers[StepWork(steps).typical()])


def batch_of_step(workload: Workload, number: int) -> HostBatch:
    """Of a trace, whether or not that step is timed."""
    if number not in workload.steps and workload.steps:
        workload = replace(workload, steps=(number,))
    return numbered_batches(workload)[number]


def typical_batch(workload: Workload) -> HostBatch:
    batches = numbered_batches(workload)
    return batches[typical_number(workload, batches)]


def typical_inputs(workload: Workload) -> tuple[Ints, Iterable[FeatureInput]]:
    """The typical batch's matrix and features. Drawn features come one at a time."""
    if workload.trace:
        has_job = workload.job is not None
        batch = (
            batch_of_step(workload, workload.typical_step) if has_job else typical_batch(workload)
        )
        return batch.matrix, batch.features()
    numbers = _drawn_numbers(workload)
    is_known = workload.has_steps and workload.typical_step in numbers
    position = numbers.index(workload.typical_step) if is_known else 0
    matrix = draw_matrices(workload)[position]
    return matrix, draw_features(workload, position, matrix)


def captured_inverse_indices(workload: Workload) -> tuple[int, Ints] | None:
    """The rank that was captured and the typical batch's inverse indices, if the file has them."""
    if workload.trace is None:
        return None
    trace = open_trace(workload.trace, workload.trace_files)
    inverse = trace.batch(typical_number(workload, numbered_batches(workload))).inverse_indices
    if inverse is None:
        return None
    rank = (trace.capture and trace.capture.place.rank) or 0
    features = list(workload.select_features) or slice(None)
    return rank, inverse[features]


def lacks_some_ids(workload: Workload) -> bool:
    """Whether its job has steps with bags, of which its capture kept only the sizes."""
    if not (workload.trace and (job := workload.job)):
        return False
    kept = open_trace(workload.trace, workload.trace_files).kept
    return not np.isin(job.numbers[job.sizes.any(axis=(1, 2))], kept).all()


def check_unchanged(trace: AnyTrace, sha256: str | None) -> None:
    if sha256 not in (None, trace.sha256):
        raise UserError("the file has changed since the workload was made from it")


def wanted_ranks(options: Fields) -> int | None:
    if not options.get("ranks") and "batch_sizes" in options:
        return len(options["batch_sizes"][0])
    return options.get("ranks")


def shaped_batches(trace: AnyTrace, options: Fields) -> dict[int, HostBatch]:
    """The batches with a matrix each, the chosen features and the wanted ranks."""
    ranks = wanted_ranks(options)
    batches: dict[int, HostBatch] = {}
    chosen = options.get("steps") or trace.numbers[: options.get("batches")]
    for number in chosen:
        with blaming(f"batch {number}"):
            raw = trace.batch(number)
            indices = cast(Ints, raw.indices)  # int32 is widened last, to copy only what is kept
            batch = HostBatch(_matrix(raw, options), raw.offsets, indices, raw.per_sample_weights)
            if options.get("select_features"):
                batch = _select(batch, options["select_features"])
            if ranks and ranks != batch.matrix.shape[1]:
                check_cells(len(batch.matrix), ranks, len(chosen))
                batch = replace(batch, matrix=split_evenly(batch.matrix.sum(axis=1), ranks))
            batches[number] = batch
            first = batches[chosen[0]]
            same_shape = batch.matrix.shape == first.matrix.shape
            same_weighting = (batch.weights is None) == (first.weights is None)
            if not (same_shape and same_weighting):
                raise UserError(
                    "it differs from batch 0 in its features, its ranks or its use of weights"
                )
    batches = {number: batch for number, batch in batches.items() if batch.matrix.any()}
    if not batches:
        raise UserError("it holds no bags")
    return batches


def _matrix(raw: UnpackedBatch, options: Fields) -> Ints:
    if raw.batch_size_per_feature_per_rank is not None:
        return raw.batch_size_per_feature_per_rank
    bags = len(raw.offsets) - 1
    features = options.get("trace_features")
    if not options.keys() & DIVISIONS:
        raise UserError("it has no matrix, though batch 0 has one")
    if not features:
        matrix = np.array(options["trace_batch_sizes"], dtype=np.int64)
        check_matrix(matrix, raw.offsets)
        return matrix
    if bags % features:
        raise UserError(
            f"its {bags:,} bags do not divide among {features:,} features; give --batch-sizes"
        )
    return np.full((features, 1), bags // features, dtype=np.int64)


def _select(batch: HostBatch, features: tuple[int, ...]) -> HostBatch:
    if max(features) >= len(batch.matrix):
        raise UserError(
            f"--select-features: there is no feature {max(features)} "
            f"among its {len(batch.matrix):,}"
        )
    return select(batch, features)


def _finished(workload: Workload, trace: AnyTrace, number: int, batch: HostBatch) -> HostBatch:
    if not trace.has_indices:
        drawn = (
            FeatureInput(
                real.lengths, draw_indices(workload, number, feature, int(real.lengths.sum()))
            )
            for feature, real in enumerate(batch.features())
        )
        return assemble(workload, number, batch.matrix, drawn)
    indices = batch.indices.astype(np.int64, copy=bool(workload.max_rows))
    if workload.max_rows:
        indices %= workload.max_rows
    if not workload.weighted:
        return HostBatch(batch.matrix, batch.offsets, indices)
    weights = batch.weights
    if weights is None:
        weights = draw_weights(workload, number, len(indices))
    return HostBatch(batch.matrix, batch.offsets, indices, weights)
