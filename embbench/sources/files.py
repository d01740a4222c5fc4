"""Any file given as WORKLOAD."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming, brief
from embbench.formats import REPORT_FORMAT, check_version
from embbench.sources import fbgemm_config, size_tables, trace_files
from embbench.sources.documents import read_document
from embbench.sources.replay import trace_workload
from embbench.sources.size_tables.find_matrix import SizeTable
from embbench.sources.specs import SuiteEntry, spec_workloads
from embbench.workload.build import Fields, build, field_name, override, parse_fields
from embbench.workload.spec import Workload
from embbench.workload.sweeps import combinations, swept_name
from embbench.workload.values import label

_DOCUMENT_SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_REDRAWN = (
    "The given batch sizes, and their skew over ranks, "
    "are replaced by a draw around each feature's mean."
)


def file_workloads(path: Path, changes: Fields, *, is_swept: bool = False) -> list[Workload]:
    """The workloads in a file, with `changes` laid over each. A --sweep replaces the file's."""
    suffix = path.suffix.lower()
    if suffix in trace_files.SUFFIXES:
        name = label(Path(path.name.removesuffix(".gz")).stem)
        return [finish({"name": name, "trace": str(path)}, changes)]
    if suffix not in _DOCUMENT_SUFFIXES:
        table = size_tables.read_size_table(path)
        with blaming(path):
            return [finish(_table_fields(table, path), changes, table.notes)]
    with blaming(path):
        entries, notes = _document_entries(read_document(path), path, changes)
        entries = [replace(entry, sweeps=()) for entry in entries] if is_swept else entries
        return [one for entry in entries for one in _swept(entry, changes, notes)]


def _swept(entry: SuiteEntry, changes: Fields, notes: list[str]) -> Iterator[Workload]:
    """A flag that sets a swept field leaves only that value."""
    sweeps = [text for text in entry.sweeps if field_name(text.partition("=")[0]) not in changes]
    for swept in combinations(sweeps):
        workload = finish(entry.fields, parse_fields(swept) | changes, notes)
        yield replace(
            workload,
            name=swept_name(workload.name, swept),
            swept=tuple(swept.items()),
            backends=entry.backends,
            phases=entry.phases,
        )


def stored_workload(spec: dict[str, Any]) -> Workload:
    """From the spec that a report holds."""
    fields = parse_fields(spec)
    if "trace" in fields:
        fields["trace"] = os.path.expanduser(fields["trace"])
    return finish(fields, {})


def _table_fields(table: SizeTable, path: Path) -> Fields:
    return parse_fields(
        {"name": path.stem, "batch_sizes": table.matrix, "feature_names": table.names or None}
    )


def _document_entries(
    document: Any, path: Path, changes: Fields
) -> tuple[list[SuiteEntry], list[str]]:
    if isinstance(document, list) or (isinstance(document, dict) and "per_feature" in document):
        return [SuiteEntry(_table_fields(size_tables.from_document(document), path))], []
    if not isinstance(document, dict):
        raise UserError(f"it holds {brief(document)}, not a workload")
    if document.get("format") == REPORT_FORMAT:
        return list(map(SuiteEntry, _report_fields(document, path))), []
    if fbgemm_config.is_config(document):
        fields, notes = fbgemm_config.config_fields(document, changes.get("ranks"))
        return [SuiteEntry({"name": label(path.stem)} | fields)], notes
    notes = []
    return spec_workloads(document, path, notes), notes


def _report_fields(report: dict[str, Any], path: Path) -> list[Fields]:
    check_version("report", report.get("version"))
    try:
        specs = [parse_fields(record["spec"]) for record in report["workloads"].values()]
    except (KeyError, TypeError, AttributeError):
        specs = []
    if not specs:
        raise UserError("the report is damaged: it holds no workload spec")
    for spec in specs:
        if "trace" not in spec:
            continue
        # A report and its trace may have been moved together.
        places = [Path(spec["trace"]).expanduser(), path.parent / Path(spec["trace"]).name]
        spec["trace"] = str(next(filter(os.path.exists, places), places[0]))
    return specs


def finish(base: Fields, changes: Fields, notes: list[str] | None = None) -> Workload:
    if "trace" in changes and "trace" not in base:
        raise UserError(
            "give traces as WORKLOAD arguments; another workload cannot be swept over them"
        )
    if "trace" not in base:
        if "select_features" in base | changes:
            raise UserError(
                "--select-features picks features out of a trace, and this workload is not one"
            )
        workload = build(override(base, changes))
        notes = list(notes or ())
        if "batch_sizes" in base and workload.batch_sizes is None:
            notes.append(_REDRAWN)
        return replace(workload, notes=tuple(notes))
    with blaming(base["trace"]):
        workload, notes = trace_workload(base | changes)
    return replace(workload, notes=tuple(notes))
