"""A trace as a workload: the fields that its batches fix, and notes on what is assumed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.traces.capture_substitutes import as_captured
from embbench.sources.traces.joined_trace import AnyTrace, JoinedTrace, open_trace
from embbench.sources.traces.replay import DIVISIONS, check_unchanged
from embbench.sources.traces.timed_steps import chosen_steps, step_notes
from embbench.workload.batches import HostBatch
from embbench.workload.build import Fields, build
from embbench.workload.spec import FIELDS, Workload, flag
from embbench.workload.steps import StepWork

T = TypeVar("T")
_DLRM_TABLES, _DLRM_BATCH = 856, 65_536
_SKEW_FIELDS = ("zipf", "zipf_offset", "heavy_hitters")
_DRAWN_ONLY = ("batch_size", "batch_std", "batch_dist", "redraw")


def trace_workload(given: Fields) -> Workload:
    """The workload of the trace that `given` names, with notes on what had to be assumed."""
    files = given.get("trace_files", ())
    trace = open_trace(given["trace"], files, needs_all_batches="batches" not in given)
    check_unchanged(trace, given.get("trace_sha256"))
    if isinstance(trace, JoinedTrace):
        trace.check_can_share_a_call(given)
    given = dict(given)
    if given.get("weighted") is False:
        given.setdefault("weight_gradients", False)
    notes = []
    first = trace.first
    is_undivided = first.batch_size_per_feature_per_rank is None and not given.keys() & DIVISIONS
    if is_undivided and "batch_sizes" in given:
        given["trace_batch_sizes"] = given.pop("batch_sizes")
    elif is_undivided:
        is_dlrm = len(first.offsets) - 1 == _DLRM_TABLES * _DLRM_BATCH
        if "features" not in given:
            assumed = "dlrm_datasets' 856 features are" if is_dlrm else "one feature is"
            notes.append(InputNote.NO_MATRIX.note(assumed=assumed))
        given["trace_features"] = given.pop("features", _DLRM_TABLES if is_dlrm else 1)
    if (step := given.pop("step", None)) is not None:
        _forget_stored_steps(given)
    job, timed, numbered = chosen_steps(trace, given, step)
    batches, work = list(numbered.values()), StepWork(job)
    notes += step_notes(trace, job.numbers[timed].tolist())
    if len(timed) < len(job) or "steps" in given or trace.numbers[: len(job)] != list(numbered):
        given |= {"steps": tuple(job.numbers[timed].tolist()), "batches": len(timed)}
    fields = (
        _selected_fields(trace, given.get("select_features", ()))
        | given
        | _measured_fields(trace, numbered[int(job.numbers[timed[0]])], given)
    )
    if trace.capture:
        captured_fields, captured_notes = as_captured(trace.capture, given)
        fields |= captured_fields
        notes += captured_notes
    if "rows" not in fields:
        unsized = build(fields | {"rows": (1,)})
        fields["rows"] = tuple(largest + 1 for largest in _largest_indices(unsized, batches))
        notes.append(InputNote.NO_ROWS.note())
    if "dim" not in fields:
        notes.append(InputNote.NO_DIMS.note(dim=Workload.dim[0]))
    if first.indices.dtype == np.int32:
        fields.setdefault("index_dtype", "int32")
    workload = build(fields)
    workload = replace(
        workload,
        notes=(*notes, *_check_rows(workload, batches)),
        job=job if step is None else job.at(np.array(timed)),
        typical_step=int(job.numbers[work.typical() if step is None else timed[0]]),
    )
    if trace.capture and trace.capture.is_inference:
        return replace(workload, backends=(INFERENCE_BACKEND,), phases=("forward",))
    if any(note.kind == InputNote.NOT_TRAINED.kind for note in notes):
        return replace(workload, phases=("forward",))
    return workload


def _forget_stored_steps(given: Fields) -> None:
    """A report's spec describes the steps that it timed, but --step chooses among them all."""
    if "trace_sha256" in given and "batch_sizes" in given:
        given.setdefault("ranks", len(given["batch_sizes"][0]))
        for name in ("batch_sizes", "bag_size", "steps", "batches"):
            given.pop(name, None)


def _selected_fields(trace: AnyTrace, features: tuple[int, ...]) -> Fields:
    """What the file says of its tables and features, for the chosen ones."""
    names = trace.first.feature_names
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


def _measured_fields(trace: AnyTrace, first: HostBatch, given: Fields) -> Fields:
    """The fields that the batches fix. A stored spec repeats them; nothing may change them."""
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
    available = len(given.get("steps") or trace.numbers)
    fields["batches"] = min(given.get("batches", available), available)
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


def _check_rows(workload: Workload, batches: list[HostBatch]) -> list[Note]:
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
        return [InputNote.INDICES_WRAPPED.note()]
    return []
