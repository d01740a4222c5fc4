"""A trace as a workload, and any workload's batches."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from embbench.errors import UserError, blaming
from embbench.sources.capture_meta import CaptureMeta
from embbench.sources.trace_files import Trace, read_trace
from embbench.sources.unpack import UnpackedBatch, check_matrix
from embbench.workload.batches import (
    FeatureInput,
    HostBatch,
    assemble,
    draw_batches,
    draw_features,
    draw_indices,
    draw_matrices,
    draw_weights,
    split_evenly,
)
from embbench.workload.build import Fields, build, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.sharding import select
from embbench.workload.spec import FIELDS, Workload, flag
from embbench.workload.values import check_cells

T = TypeVar("T")
_DLRM_TABLES, _DLRM_BATCH = 856, 65_536
_SKEW_FIELDS = ("zipf", "zipf_offset", "heavy_hitters")
_DIVISIONS = {"trace_features", "trace_batch_sizes"}
_DRAWN_ONLY = ("batch_size", "batch_std", "batch_dist", "redraw")


def load_batches(workload: Workload) -> list[HostBatch]:
    if workload.trace is None:
        return draw_batches(workload)
    with blaming(workload.trace):
        trace = read_trace(Path(workload.trace))
        _check_unchanged(trace, workload.trace_sha256)
        options = {name: value for name in FIELDS if (value := getattr(workload, name))}
        batches = _shaped(trace, options)
        return [_finished(workload, trace, number, batch) for number, batch in enumerate(batches)]


def first_batch(workload: Workload) -> tuple[list[Ints], Iterable[FeatureInput]]:
    """Every batch's matrix, and the first one's features, which are drawn one at a time."""
    if workload.trace is None:
        matrices = draw_matrices(workload)
        return matrices, draw_features(workload, 0, matrices[0])
    batches = load_batches(workload)
    return [batch.matrix for batch in batches], batches[0].features()


def captured_inverse_indices(workload: Workload) -> tuple[int, Ints] | None:
    """The first batch's, if its file has them, and the rank whose samples they are of."""
    if workload.trace is None:
        return None
    trace = read_trace(Path(workload.trace))
    inverse = trace.batches[0].inverse_indices
    if inverse is None:
        return None
    rank = (trace.capture and trace.capture.place.rank) or 0
    features = list(workload.select_features) or slice(None)
    return rank, inverse[features]


def trace_workload(given: Fields) -> Workload:
    """The workload of the trace that `given` names, with notes on what had to be assumed."""
    trace = read_trace(Path(given["trace"]))
    _check_unchanged(trace, given.get("trace_sha256"))
    given = dict(given)
    notes = []
    first = trace.batches[0]
    is_undivided = first.batch_size_per_feature_per_rank is None and not given.keys() & _DIVISIONS
    if is_undivided and "batch_sizes" in given:
        given["trace_batch_sizes"] = given.pop("batch_sizes")
    elif is_undivided:
        is_dlrm = len(first.offsets) - 1 == _DLRM_TABLES * _DLRM_BATCH
        if "features" not in given:
            assumed = "dlrm_datasets' 856 features are" if is_dlrm else "one feature is"
            notes.append(
                f"The file has no matrix; {assumed} assumed. --features or --batch-sizes sets it."
            )
        given["trace_features"] = given.pop("features", _DLRM_TABLES if is_dlrm else 1)
    batches = _shaped(trace, given)
    fields = (
        _selected_fields(trace, given.get("select_features", ()))
        | given
        | _measured_fields(trace, batches, given)
    )
    if trace.capture:
        _use_captured_dtype(trace.capture, fields, given, notes)
        notes += [note for name, note in trace.capture.notes.items() if name not in given]
        if not trace.capture.table_dtypes and "optimizer" not in fields:
            notes.append(
                "The capture names no optimizer; rowwise Adagrad is assumed. --optimizer sets it."
            )
    if "rows" not in fields:
        unsized = build(fields | {"rows": (1,)})
        fields["rows"] = tuple(largest + 1 for largest in _largest_indices(unsized, batches))
        notes.append("Each table's rows are inferred from its largest index; --rows sets them.")
    if "dim" not in fields:
        notes.append(f"The file has no dims; {Workload.dim[0]} is assumed. --dim sets them.")
    if first.indices.dtype == np.int32 and "index_dtype" not in fields:
        notes.append(
            "The file's indices are int32. They run as int64 unless you pass --index-dtype int32."
        )
    if not trace.has_indices:
        notes.append(
            "This capture holds no ids; indices are drawn with a skew fitted to the real ones."
        )
    workload = build(fields)
    workload = replace(workload, notes=(*notes, *_check_rows(workload, batches)))
    if trace.capture and trace.capture.is_inference:
        return replace(workload, backends=("fbgemm-nbit",), phases=("forward",))
    return workload


def _use_captured_dtype(
    capture: CaptureMeta, fields: Fields, given: Fields, notes: list[str]
) -> None:
    """The inference module's tables may differ in type, and a workload's may not."""
    if len(set(capture.table_dtypes)) < 2 or "weights_dtype" in given:
        return
    tables = capture.fields["feature_tables"]
    features_of = defaultdict(list)
    for feature in given.get("select_features") or range(len(tables)):
        features_of[capture.table_dtypes[tables[feature]]].append(str(feature))
    commonest = max(features_of, key=lambda dtype: len(features_of[dtype]))
    fields |= parse_fields({"weights_dtype": commonest})
    for dtype, features in features_of.items():
        if dtype != commonest:
            notes.append(
                f"The module's {dtype} tables are replayed as {commonest}; "
                f"--select-features {','.join(features)} replays them alone as they are."
            )


def _check_unchanged(trace: Trace, sha256: str | None) -> None:
    if sha256 not in (None, trace.sha256):
        raise UserError("the file has changed since the workload was made from it")


def _shaped(trace: Trace, options: Fields) -> list[HostBatch]:
    """The batches with a matrix each, the chosen features and the wanted ranks."""
    ranks = options.get("ranks")
    if not ranks and "batch_sizes" in options:
        ranks = len(options["batch_sizes"][0])
    batches = []
    for number, raw in enumerate(trace.batches[: options.get("batches")]):
        with blaming(f"batch {number}"):
            indices = cast(Ints, raw.indices)  # int32 is widened last, to copy only what is kept
            batch = HostBatch(_matrix(raw, options), raw.offsets, indices, raw.per_sample_weights)
            if options.get("select_features"):
                batch = _select(batch, options["select_features"])
            if ranks and ranks != batch.matrix.shape[1]:
                check_cells(len(batch.matrix), ranks)
                batch = replace(batch, matrix=split_evenly(batch.matrix.sum(axis=1), ranks))
            batches.append(batch)
            same_shape = batch.matrix.shape == batches[0].matrix.shape
            same_weighting = (batch.weights is None) == (batches[0].weights is None)
            if not (same_shape and same_weighting):
                raise UserError(
                    "its features, its ranks or its having weights differ from batch 0's"
                )
    batches = [batch for batch in batches if batch.matrix.any()]
    if not batches:
        raise UserError("it holds no bags")
    return batches


def _matrix(raw: UnpackedBatch, options: Fields) -> Ints:
    if raw.batch_size_per_feature_per_rank is not None:
        return raw.batch_size_per_feature_per_rank
    bags = len(raw.offsets) - 1
    features = options.get("trace_features")
    if not options.keys() & _DIVISIONS:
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


def _selected_fields(trace: Trace, features: tuple[int, ...]) -> Fields:
    """What the file says of its tables and features, for the chosen ones."""
    names = trace.batches[0].feature_names
    fields: Fields = ({"feature_names": names} if names else {}) | trace.fields
    if not features:
        return fields
    of_feature = features
    if "feature_tables" in fields:
        of_feature = _picked("feature_tables", fields["feature_tables"], features)
    tables = {table: number for number, table in enumerate(dict.fromkeys(of_feature))}
    for name, value in fields.items():
        per = FIELDS[name].per or name.removesuffix("_names")
        if per in ("table", "feature") and len(value) > 1:
            fields[name] = _picked(name, value, list(tables) if per == "table" else features)
    as_in_the_file = {"feature_names": tuple(f"f{feature}" for feature in features)}
    return (
        as_in_the_file | fields | {"feature_tables": tuple(tables[table] for table in of_feature)}
    )


def _picked(name: str, items: Sequence[T], numbers: Sequence[int]) -> tuple[T, ...]:
    if max(numbers) >= len(items):
        raise UserError(f"its {name} has only {len(items)} values")
    return tuple(items[number] for number in numbers)


def _measured_fields(trace: Trace, batches: list[HostBatch], given: Fields) -> Fields:
    """The fields that the batches fix. A stored spec repeats them; nothing may change them."""
    first = batches[0]
    means = np.diff(first.index_starts) / np.maximum(first.matrix.sum(axis=1), 1)
    fixed = {
        "batch_sizes": tuple(map(tuple, first.matrix.tolist())),
        "features": len(means),
        "bag_size": tuple(means.tolist()),
    }
    unchangeable = [*fixed, *_DRAWN_ONLY, "bag_std"]
    if trace.has_indices:
        unchangeable += _SKEW_FIELDS
    for name in unchangeable:
        if name in given and given[name] != fixed.get(name) and not _is_default(name, given[name]):
            raise UserError(f"{flag(name)} cannot change a trace, which is replayed exactly")
    fields: Fields = dict(fixed)
    if first.weights is not None and "weighted" not in given:
        fields["weighted"] = True
    fields["batches"] = min(given.get("batches", len(trace.batches)), len(trace.batches))
    fields["trace_sha256"] = trace.sha256
    return fields


def _is_default(name: str, value: object) -> bool:
    return (
        name in ("bag_std", *_SKEW_FIELDS)
        and isinstance(value, tuple)
        and set(value) == set(getattr(Workload, name))
    )


def _largest_indices(workload: Workload, batches: list[HostBatch]) -> list[int]:
    return [
        max(
            int(batch.indices[batch.span_of(feature)].max(initial=0))
            for batch in batches
            for feature in features
        )
        for features in workload.features_by_table()
    ]


def _check_rows(workload: Workload, batches: list[HostBatch]) -> list[str]:
    sizes = zip(workload.rows, _largest_indices(workload, batches), strict=True)
    beyond = [
        (table, rows, largest) for table, (rows, largest) in enumerate(sizes) if largest >= rows
    ]
    for table, rows, largest in beyond:
        if rows != workload.max_rows:
            raise UserError(
                f"index {largest:,} is out of range for table {table}, which has {rows:,} rows; "
                "--rows sets them"
            )
    if beyond:
        return ["Indices beyond --max-rows are wrapped around, so this is not an exact replay."]
    return []


def _finished(workload: Workload, trace: Trace, number: int, batch: HostBatch) -> HostBatch:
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
