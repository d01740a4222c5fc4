"""The files of a capture as one model, in which each feature appears once.

What a file sees of a feature depends on how its table is sharded:

- A whole table, or a column shard, sees every rank's bags and all their ids. It counts once.
- A row shard sees every rank's bags, and the ids in its own rows. Lookups add up over the shards.
- A data-parallel copy sees only its own rank's bags, and so gives one column of the matrix.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.sources.traces.capture_meta import CapturedJob, CapturePlace, FeatureOrigin
from embbench.sources.traces.captured_steps import at_steps
from embbench.sources.traces.replay import batch_of_step
from embbench.sources.traces.trace_files import read_capture_meta
from embbench.workload.batches import FeatureInput, split_evenly
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes, StepWork, check_steps
from embbench.workload.values import distinct_names


@dataclass(frozen=True, eq=False)
class CapturedCall:
    workload: Workload
    steps: StepSizes
    place: CapturePlace
    job: CapturedJob


@dataclass(frozen=True, eq=False)
class _View:
    """What one file sees of one feature."""

    call: CapturedCall
    feature: int
    origin: FeatureOrigin
    sizes: Ints  # [step, rank]
    lookups: Ints


@dataclass(frozen=True)
class WholeModel:
    workload: Workload  # it describes the model, and cannot be run
    matrix: Ints  # of the typical step
    inputs: list[FeatureInput]
    tables: int
    owners: list[int]  # the ranks whose files were given


def calls_by_model(workloads: Sequence[Workload]) -> dict[str, list[CapturedCall]]:
    """Of captures that hold every step. Validation is no model of its own beside training."""
    models = defaultdict(list)
    for workload in workloads:
        if workload.part and workload.trace and workload.job and not workload.swept:
            meta = read_capture_meta(Path(workload.trace))
            if meta and meta.job:
                call = CapturedCall(workload, workload.job, meta.place, meta.job)
                models[workload.part.model].append(call)
    return {
        name: calls
        for name, calls in models.items()
        if calls[0].job.trains or not (name.endswith(".eval") and name[:-5] in models)
    }


def whole_model(name: str, calls: list[CapturedCall]) -> WholeModel:
    numbers = np.unique(np.concatenate([call.steps.numbers for call in calls]))
    numbers = numbers[numbers < min(call.job.steps for call in calls)]
    if not len(numbers):
        raise UserError("its files have no step in common")
    owners = sorted({call.place.rank or 0 for call in calls})
    ranks = calls[0].place.world_size or len(owners)
    by_owner = np.zeros((len(numbers), len(owners)), dtype=np.int64)
    for call in calls:
        if call.steps.by_owner is not None:
            owner = owners.index(call.place.rank or 0)
            by_owner[:, owner] += at_steps(numbers, call.steps, call.steps.by_owner)[:, 0]
    features = _features([view for call in calls for view in _views(call, numbers, ranks)])
    sizes, lookups = zip(*(_cells(views, ranks) for views in features), strict=True)
    if len({cells.shape for cells in sizes}) > 1:
        raise UserError("its features were not all seen for the same ranks")
    check_steps(len(numbers), len(features), sizes[0].shape[1])
    job = StepSizes(np.stack(sizes, axis=1), numbers, np.stack(lookups, axis=1), by_owner)
    typical = StepWork(job).typical()
    origins = [views[0].origin for views in features]
    tables = {origin.table: origin for origin in origins}
    sharded = [views for views in features if views[0].origin.first_row is not None]
    is_split = any(views[0].sizes.shape[1] < ranks for views in sharded)
    workload = replace(
        calls[0].workload,
        name=name,
        features=len(features),
        ranks=job.sizes.shape[2],
        feature_names=tuple(distinct_names([origin.feature for origin in origins])),
        feature_tables=tuple(list(tables).index(origin.table) for origin in origins),
        table_names=tuple(tables),
        rows=tuple(origin.rows for origin in tables.values()),
        dim=tuple(origin.dim for origin in tables.values()),
        job=job,
        typical_step=int(numbers[typical]),
        notes=(InputNote.FIXED_BATCH_SPLIT.note(),) if is_split else (),
    )
    all_tables = {origin.table for call in calls for origin in _origins(call, ranks)}
    inputs = list(_inputs(features, workload.typical_step, typical))
    return WholeModel(workload, job.sizes[typical], inputs, len(all_tables), owners)


def _origins(call: CapturedCall, ranks: int) -> list[FeatureOrigin]:
    workload = call.workload
    if origins := call.job.origins:
        if call.steps.sizes.shape[2] not in (1, ranks) and ranks > 1:
            raise UserError(f"{workload.name} does not have a column for each of {ranks} ranks")
        return [origins[feature] for feature in workload.select_features or range(len(origins))]
    # Without TorchRec, a matrix with one column is taken as the rank's own samples.
    prefix = f"{call.place.short_module}." if call.place.module else ""
    return [
        FeatureOrigin(
            ("" if workload.feature_names else prefix) + workload.feature_name(feature),
            prefix + workload.table_name(table),
            workload.rows[table],
            workload.dim[table],
            None if call.steps.sizes.shape[2] == 1 else 0,
        )
        for feature, table in enumerate(workload.feature_tables)
    ]


def _views(call: CapturedCall, numbers: Ints, ranks: int) -> Iterator[_View]:
    assert call.steps.lookups is not None
    sizes = at_steps(numbers, call.steps, call.steps.sizes)
    lookups = at_steps(numbers, call.steps, call.steps.lookups)
    for feature, origin in enumerate(_origins(call, ranks)):
        yield _View(call, feature, origin, sizes[:, feature], lookups[:, feature])


def _features(views: list[_View]) -> list[list[_View]]:
    """For each feature, the views that make it up together. Their order is that of the files."""
    parts: dict[object, dict[int, _View]] = defaultdict(dict)
    for view in views:
        origin, place = view.origin, view.call.place
        if origin.first_row is None:
            parts[origin.feature, origin.table, place.tag].setdefault(place.rank or 0, view)
        else:
            key = origin.feature, origin.table, place.tag, view.sizes.tobytes()
            parts[key].setdefault(origin.first_row, view)
    # Other tables and calls may read the same feature. With other sizes it is another input.
    features: dict[object, list[_View]] = {}
    for by_part in parts.values():
        own = [by_part[part] for part in sorted(by_part)]
        sizes = _side_by_side(own) if own[0].origin.first_row is None else own[0].sizes
        features.setdefault((own[0].origin.feature, sizes.sum(axis=1).tobytes()), own)
    return list(features.values())


def _side_by_side(views: list[_View]) -> Ints:
    return np.hstack([view.sizes for view in views])


def _cells(views: list[_View], ranks: int) -> tuple[Ints, Ints]:
    """A feature's sizes and lookups, by step and source rank."""
    if views[0].origin.first_row is None:
        return _side_by_side(views), np.hstack([view.lookups for view in views])
    sizes, lookups = views[0].sizes, np.sum([view.lookups for view in views], axis=0)
    if sizes.shape[1] == 1:  # without VBE, the module is told only the sum of the ranks' batches
        return split_evenly(sizes[:, 0], ranks), split_evenly(lookups[:, 0], ranks)
    return sizes, lookups


def _inputs(features: list[list[_View]], number: int, position: int) -> Iterator[FeatureInput]:
    calls = dict.fromkeys(
        view.call for views in features for view in views if view.sizes[position].any()
    )
    batches = {call: batch_of_step(call.workload, number) for call in calls}
    for views in features:
        lengths, ids = [], []
        for view in views:
            if batch := batches.get(view.call):
                lengths.append(np.diff(batch.offsets_of(view.feature)))
                own = batch.indices[batch.span_of(view.feature)] + (view.origin.first_row or 0)
                ids.append(own % view.origin.rows)  # --rows may have made the shard larger
        if not lengths:
            yield FeatureInput(np.zeros(0, dtype=np.int64), [])
        elif views[0].origin.first_row is None:
            yield FeatureInput(np.concatenate(lengths), [np.concatenate(ids)])
        else:
            yield FeatureInput(np.sum(lengths, axis=0), [np.concatenate(ids)])
