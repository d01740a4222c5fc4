"""A stored report as a WORKLOAD, to run its workloads again."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench.errors import UserError
from embbench.formats import REPORT_FORMAT
from embbench.notes import InputNote, untyped
from embbench.report.reading import decode_report
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.system import privacy
from embbench.workload.build import parse_fields
from embbench.workload.model import Model, Table, split, whole_table
from embbench.workload.spec import DENSE, Fields, Workload
from embbench.workload.summary import Sharding
from embbench.workload.sweeps import swept_model

_DENSE_NOTE = "dense-module"
_OF_THAT_RUN = (
    _DENSE_NOTE,
    "steps-of-a-call-timed",
    "seldom-called",
    InputNote.STEPS_TIMED.kind,
    InputNote.STEP_TIMED.kind,
    "worst-step-timed",
)


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    """What was assumed when the report was made is still assumed, so its notes come along."""
    report, switches = decode_report(source.text), privacy.switches()
    if not report.workloads:
        raise UserError("the report holds no workload")
    unset = [
        InputNote.SWITCH_NOT_SET.note(name=name, value=value)
        for name, value in report.environment.switches.items()
        if switches.get(name) != value
    ]
    entries = []
    for record in report.workloads.values():
        fields = stored_fields(record.spec, [source.path.parent])
        notes = record.caveats or list(map(untyped, record.notes))
        lacks_steps = InputNote.STEPS_TIMED.is_among(notes) and "trace" not in fields
        step = changes.get("step", "typical")
        # A seldom made call rightly lacks the steps in which it is not made.
        is_needed = step == "worst" or record.in_model.frequency == 1
        if lacks_steps and is_needed and step not in ("typical", *fields.get("steps", ())):
            raise UserError(
                f"--step {step}: the report holds only the steps that were timed; give the job's "
                "file"
            )
        if any(note.kind == _DENSE_NOTE for note in notes):  # before 0.4, only this note said so
            fields |= DENSE
        if part := record.in_model:
            is_scaled = part.is_scaled or bool(changes)
            part = replace(part, model=swept_model(part, record.swept), is_scaled=is_scaled)
        notes = [note for note in notes if note.kind not in _OF_THAT_RUN] + unset
        if model := _stored_model(report.sharding, fields, changes):
            fields["table_names"] = model.whole.table_names
        entries.append(WorkloadEntry(fields, notes=tuple(notes), part=part, model=model))
    return entries


def stored_fields(spec: dict[str, Any], report_folders: Iterable[Path]) -> Fields:
    """A trace is looked for at its stored path and beside the report."""
    fields = parse_fields(spec)
    if trace := fields.get("trace"):
        places = (place for folder in report_folders for place in privacy.places_of(trace, folder))
        fields["trace"] = str(next(filter(os.path.exists, places), trace))
    return fields


def _stored_model(plan: Sharding | None, spec: Fields, changes: Fields) -> Model | None:
    """A report of `dist` has one workload, even for a model whose calls differ."""
    if not (plan and (plan.table_settings or plan.replicas[1:] or not plan.copies_are_dense)):
        return None
    if changes.keys() & {"ranks", "batch_sizes"}:
        raise UserError("--ranks and --batch-sizes cannot change its model; give the model's file")
    tables = []
    try:
        for n, name in enumerate(plan.table_names):
            settings = dict(plan.table_settings[n]) if plan.table_settings else {}
            module, call = settings.pop("module", ""), settings.pop("call", "")
            whole = whole_table(name, module, spec["rows"][n], spec["dim"][n], call)
            shards = split(whole, plan.shardings[n], plan.shard_owners[n], plan.column_shards[n])
            tables.append(Table(module, parse_fields(settings), shards=tuple(shards), call=call))
    except (LookupError, ZeroDivisionError):
        raise UserError("the report is damaged: its plan does not fit its tables") from None
    names = Workload(table_names=tuple(plan.table_names))
    return Model(names, tables, plan.replicas, copies_are_dense=plan.copies_are_dense)


READER = Reader(lambda source: source.top_level().get("format") == REPORT_FORMAT, _read)
