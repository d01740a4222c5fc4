"""Any file given as WORKLOAD: tells which kind it is, and lays the flags over what it holds."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from embbench.errors import UserError, blaming, brief
from embbench.formats import REPORT_FORMAT, check_version
from embbench.notes.inputs import InputNote, is_settled
from embbench.notes.note import Note, untyped
from embbench.sources import fbgemm_config, size_tables
from embbench.sources.captures import folder as capture_folder
from embbench.sources.documents import MAX_TEXT_BYTES, parse_document
from embbench.sources.entries import Entry
from embbench.sources.kineto import events
from embbench.sources.kineto import kernel_calls as kineto
from embbench.sources.planner import kernel_calls as planner
from embbench.sources.planner import statistics
from embbench.sources.size_tables.table import SizeTable
from embbench.sources.specs import spec_workloads
from embbench.sources.traces import trace_files
from embbench.sources.traces.trace_workload import trace_workload
from embbench.system import privacy
from embbench.textfile import content_suffix, read_text
from embbench.workload.build import Fields, build, field_name, override, parse_fields
from embbench.workload.spec import Workload
from embbench.workload.summary import ModelPart
from embbench.workload.sweeps import combinations, swept_model, swept_name
from embbench.workload.values import label

_DOCUMENT_SUFFIXES = (".toml", ".yaml", ".yml", ".json")


def file_workloads(path: Path, changes: Fields, *, is_swept: bool = False) -> list[Workload]:
    """The workloads in a file, with `changes` laid over each. A --sweep replaces the file's."""
    if trace_files.holds_batches(path):
        return [finish({"name": capture_folder.trace_name(path), "trace": str(path)}, changes)]
    with blaming(path):
        entries, used = _entries(path, changes)
        changes = {name: value for name, value in changes.items() if name not in used}
        entries = [replace(entry, sweeps=()) for entry in entries] if is_swept else entries
        return [one for entry in entries for one in _swept(entry, changes)]


def _entries(path: Path, changes: Fields) -> tuple[list[Entry], tuple[str, ...]]:
    """With the flags that the reader has already applied."""
    if path.is_dir():
        return capture_folder.kernel_calls(path, changes), capture_folder.READ_HERE
    size_tables.check_not_a_workbook(path)
    text, suffix = read_text(path, MAX_TEXT_BYTES), content_suffix(path)
    model = label(path.name.lstrip(".").partition(".")[0] or "model")
    events.check_not_an_execution_trace(text)
    if events.is_trace(text):
        return kineto.kernel_calls(text, model, changes), kineto.READ_HERE
    if suffix in _DOCUMENT_SUFFIXES:
        return _document_entries(parse_document(text, suffix), path, changes), ()
    if statistics.is_statistics(text):
        return planner.kernel_calls(statistics.parse(text), model, changes), planner.READ_HERE
    return [_table_entry(size_tables.parse_size_table(text, suffix), path)], ()


def _swept(entry: Entry, changes: Fields) -> Iterator[Workload]:
    """A flag that sets a swept field leaves only that value."""
    sweeps = [text for text in entry.sweeps if field_name(text.partition("=")[0]) not in changes]
    for swept in combinations(sweeps):
        given = parse_fields(swept) | changes
        workload = finish(entry.fields, given)
        notes = [note for note in entry.notes if not is_settled(note, given)]
        # An older report has, without their kinds, the notes that its trace makes again.
        by_text = {note.text: note for note in (*notes, *workload.notes)}
        yield replace(
            workload,
            name=swept_name(workload.name, swept),
            swept=tuple(swept.items()),
            notes=tuple(by_text.values()),
            backends=entry.backends or workload.backends,
            phases=entry.phases or workload.phases,
            part=entry.part,
            planned_owners=entry.planned_owners,
        )


def stored_workload(spec: dict[str, Any]) -> Workload:
    """From the spec that a report holds."""
    fields = parse_fields(spec)
    if "trace" in fields:
        fields["trace"] = os.path.expanduser(fields["trace"])
    return finish(fields, {})


def _table_entry(table: SizeTable, path: Path) -> Entry:
    fields = {"name": path.stem, "batch_sizes": table.matrix, "feature_names": table.names or None}
    notes = tuple(InputNote.SIZE_TABLE.note(sentence=sentence) for sentence in table.notes)
    return Entry(parse_fields(fields), notes=notes)


def _document_entries(document: Any, path: Path, changes: Fields) -> list[Entry]:
    if isinstance(document, list) or (isinstance(document, dict) and "per_feature" in document):
        return [_table_entry(size_tables.from_document(document), path)]
    if not isinstance(document, dict):
        raise UserError(f"it holds {brief(document)}, not a workload")
    if document.get("format") == REPORT_FORMAT:
        return _report_entries(document, path, changes)
    if fbgemm_config.is_config(document):
        fields, notes = fbgemm_config.config_fields(document, changes)
        return [Entry({"name": label(path.stem)} | fields, notes=tuple(notes))]
    notes = []
    entries = spec_workloads(document, path, notes)
    return [replace(entry, notes=tuple(notes)) for entry in entries]


def _report_entries(report: dict[str, Any], path: Path, changes: Fields) -> list[Entry]:
    """What was assumed then is still assumed, so its notes come along."""
    check_version("report", report.get("version"))
    try:
        unset = _unset_switches(report)
        entries = [
            Entry(
                parse_fields(record["spec"]),
                notes=_stored_notes(record) + unset,
                part=_stored_part(record),
            )
            for record in report["workloads"].values()
        ]
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError):
        entries = []
    if not entries:
        raise UserError("the report is damaged: it holds no workload spec")
    for spec in (entry.fields for entry in entries if "trace" in entry.fields):
        # A report and its trace may have been moved together.
        places = [Path(spec["trace"]).expanduser(), path.parent / Path(spec["trace"]).name]
        spec["trace"] = str(next(filter(os.path.exists, places), places[0]))
    if not changes:
        return entries
    return [replace(one, part=one.part and replace(one.part, is_scaled=True)) for one in entries]


def _stored_notes(record: dict[str, Any]) -> tuple[Note, ...]:
    if record.get("caveats"):
        return msgspec.convert(record["caveats"], tuple[Note, ...])
    return tuple(map(untyped, msgspec.convert(record.get("notes", ()), tuple[str, ...])))


def _unset_switches(report: dict[str, Any]) -> tuple[Note, ...]:
    stored, now = report.get("environment", {}).get("switches", {}), privacy.switches()
    return tuple(
        InputNote.SWITCH_NOT_SET.note(name=name, value=value)
        for name, value in stored.items()
        if now.get(name) != value
    )


def _stored_part(record: dict[str, Any]) -> ModelPart | None:
    part = msgspec.convert(record.get("part"), ModelPart | None)
    return replace(part, model=swept_model(part, record.get("swept", {}))) if part else None


def finish(base: Fields, changes: Fields) -> Workload:
    if "owner" in base | changes:
        raise UserError("--owner needs planner statistics, a capture's folder, or a --plan")
    if "trace" in changes and "trace" not in base:
        raise UserError(
            "give traces as WORKLOAD arguments; another workload cannot be swept over them"
        )
    if "trace" in base:
        with blaming(base["trace"]):
            return trace_workload(base | changes)
    if "select_features" in base | changes:
        raise UserError(
            "--select-features picks features out of a trace, and this workload is not one"
        )
    workload = build(override(base, changes))
    is_redrawn = "batch_sizes" in base and workload.batch_sizes is None
    return replace(workload, notes=(InputNote.SIZES_REDRAWN.note(),)) if is_redrawn else workload
