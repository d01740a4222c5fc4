"""Spec files: one workload or a suite, with named tables and features."""

import os
from contextlib import suppress
from itertools import cycle
from typing import Any

from embbench.backends.registry import relative_to
from embbench.errors import UserError, blaming, brief, suggestion
from embbench.formats import check_version
from embbench.sources.entries import Reader, Source, WorkloadEntry, named_after
from embbench.sources.sizes.files import with_size_table
from embbench.workload import values
from embbench.workload.build import override, parse_fields
from embbench.workload.presets import preset_fields
from embbench.workload.spec import FIELDS, Fields, Workload
from embbench.workload.sweeps import sweep_texts
from embbench.workload.values import label, listed

_Entries = dict[str, dict[str, Any]]  # the keys of each table or feature, by its name
_HOW_TO_RUN = ("backend", "phase", "sweep")
_OF_A_MATRIX = {"batch_sizes", "step_sizes", "feature_names"}
_STRUCTURE = ("preset", "tables", "workloads", "version", "description", *_HOW_TO_RUN)


def _read(source: Source) -> list[WorkloadEntry]:
    document, name = source.document, named_after(source.path)
    if not isinstance(document, dict):
        raise UserError(f"it holds {brief(document)}, not a workload")
    check_version("spec", document.get("version", 1))
    if "workloads" not in document:
        return [_entry(source, document, WorkloadEntry({"name": name}))]
    defaults = _entry(source, document | {"preset": None}, WorkloadEntry({}))
    suite = []
    for number, keys in enumerate(_listed_keys(document["workloads"], "workloads")):
        with blaming(f"workload {keys.get('name', number)}"):
            if "workloads" in keys:
                raise UserError("a suite cannot hold another suite")
            shared = {key: document.get(key) for key in ("preset", *_HOW_TO_RUN)}
            shared["name"] = keys.get("preset", f"{name}-{number}")
            suite.append(_entry(source, shared | keys, defaults))
    return suite


def _entry(source: Source, keys: dict[str, Any], defaults: WorkloadEntry) -> WorkloadEntry:
    def names(key: str) -> tuple[str, ...]:
        with blaming(key):
            return () if keys.get(key) is None else listed(label)(keys[key])

    folder = source.path.parent
    raw = {key: value for key, value in keys.items() if key not in _STRUCTURE}
    if "batch_size_per_feature_per_rank" in raw:
        raw["batch_sizes"] = raw.pop("batch_size_per_feature_per_rank")
    features = raw.pop("features") if isinstance(raw.get("features"), list | dict) else None
    raw, notes = with_size_table(raw, folder, source.reading)
    given = parse_fields(raw, other_keys=_STRUCTURE)
    if "trace" in given:
        given["trace"] = os.path.join(folder, os.path.expanduser(given["trace"]))
    preset = preset_fields(str(keys["preset"])) if keys.get("preset") else {}
    fields = override(override(preset, defaults.fields), given)
    if keys.get("tables") is not None:
        fields |= _columns(_by_name(keys["tables"], "table"), "table", fields)
    if features is not None:
        columns = _feature_fields(_by_name(features, "feature"), fields)
        if "batch_sizes" in given and "batch_sizes" not in columns:
            # The spec gives both the matrix and the features, so they must fit.
            matrix = {name: given[name] for name in given.keys() & _OF_A_MATRIX}
            fields = override(fields | columns, matrix) | {"features": columns["features"]}
        else:
            fields = override(fields, columns)
    with blaming("sweep"):
        sweeps = sweep_texts(keys.get("sweep"))
    backends = tuple(relative_to(folder, name) for name in names("backend"))
    return WorkloadEntry(fields, backends, names("phase"), sweeps, notes=defaults.notes + notes)


def _listed_keys(value: Any, key: str) -> list[dict[str, Any]]:
    """The items of a section, which is a list of mappings, or a mapping of them by name."""
    with suppress(TypeError, AttributeError):
        items = value
        if isinstance(value, dict):
            items = [{"name": name} | (item or {}) for name, item in value.items()]
        if entries := [{k.replace("-", "_"): v for k, v in item.items()} for item in items]:
            return entries
    raise UserError(f"{key}: {brief(value)} is not a list of entries with keys")


def _by_name(section: Any, per: str) -> _Entries:
    entries = _listed_keys(section, f"{per}s")
    names = [entry.get("name", f"{per[0]}{number}") for number, entry in enumerate(entries)]
    named = dict(zip(listed(label)(names), entries, strict=True))
    if len(named) < len(names):
        raise UserError(f"two {per}s have the same name, in {brief(names)}")
    return named


def _columns(entries: _Entries, per: str, fields: Fields, *other_keys: str) -> Fields:
    """One list for each field. What an entry leaves out comes from the workload's own value."""
    keys = [name for name, info in FIELDS.items() if info.per == per]
    known = ["name", *keys, *other_keys]
    for name, entry in entries.items():
        for key in entry:
            if key not in known:
                raise UserError(
                    f"{per} {name}: {key!r} is not a key of a {per}. {suggestion(key, known)}"
                )
    columns: Fields = {f"{per}_names": tuple(entries)}
    for key in keys:
        is_given = [key in entry for entry in entries.values()]
        if not any(is_given):
            continue
        inherited = fields.get(key, getattr(Workload, key))
        if len(inherited) not in (1, len(entries)) and not all(is_given):
            raise UserError(
                f"{key} has {len(inherited)} values, but there are {len(entries)} {per}s"
            )
        column = []
        for name, default in zip(entries, cycle(inherited)):
            with blaming(f"{per} {name}: {key}"):
                column += FIELDS[key].parse([entries[name].get(key, default)])
        columns[key] = tuple(column)
    return columns


def _feature_fields(entries: _Entries, fields: Fields) -> Fields:
    columns = _columns(entries, "feature", fields, "table", "batch_sizes")
    columns["features"] = len(entries)
    if rows := [entry["batch_sizes"] for entry in entries.values() if "batch_sizes" in entry]:
        for name, entry in entries.items():
            if "batch_sizes" not in entry:
                raise UserError(f"feature {name} has no batch_sizes, though other features have")
        with blaming("batch_sizes"):
            columns["batch_sizes"] = values.matrix(rows)
    tables = {name: number for number, name in enumerate(fields.get("table_names", ()))}
    # A feature that names no table reads its namesake.
    if any("table" in entry or name in tables for name, entry in entries.items()):
        chosen = [
            _table_number(name, entry.get("table", name), tables) for name, entry in entries.items()
        ]
        if unread := set(tables.values()) - set(chosen):
            raise UserError(f"no feature reads table {list(tables)[min(unread)]}")
        columns |= parse_fields({"feature_tables": chosen})
    return columns


def _table_number(feature: str, table: Any, tables: dict[str, int]) -> int:
    if str(table) in tables:
        return tables[str(table)]
    if str(table).isdecimal():
        return int(table)
    raise UserError(
        f"feature {feature}: there is no table {brief(table)}. {suggestion(str(table), tables)}"
    )


READER = Reader(lambda source: source.is_document, lambda source, _: source.once(_read))
