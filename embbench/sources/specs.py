"""Spec files: one workload or a suite, with named tables and features."""

import os
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming, brief, suggestion
from embbench.sources.size_tables import with_size_table
from embbench.workload.build import Fields, override, parse_fields
from embbench.workload.presets import preset_fields
from embbench.workload.spec import SETTINGS, Workload
from embbench.workload.values import label, listed, plain

_STRUCTURE = ("preset", "tables", "workloads", "version", "description")
_VERSION = "1"


def spec_workloads(document: dict[str, Any], path: Path) -> list[Fields]:
    if str(document.get("version", _VERSION)) != _VERSION:
        raise UserError(f"spec version {brief(document['version'])} is not one that this embbench reads ({_VERSION})")
    shared = {key: value for key, value in document.items() if key != "workloads"}
    if "workloads" not in document:
        return [_workload(shared, path, {"name": path.stem})]
    suite = []
    for number, entry in enumerate(_entries(document["workloads"], "workloads")):
        with blaming(f"workload {entry.get('name', number)}"):
            if "workloads" in entry:
                raise UserError("a suite cannot hold another suite")
            named = {"name": entry.get("preset", f"{path.stem}-{number}")} | entry
            suite.append(
                _workload(
                    named | {"preset": (shared | entry).get("preset")},
                    path,
                    _workload(shared | {"preset": None}, path, {}),
                )
            )
    return suite


def _workload(entry: dict[str, Any], path: Path, defaults: Fields) -> Fields:
    raw = {key: value for key, value in entry.items() if key not in _STRUCTURE}
    if "batch_size_per_feature_per_rank" in raw:
        raw["batch_sizes"] = raw.pop("batch_size_per_feature_per_rank")
    features = raw.pop("features") if isinstance(raw.get("features"), list | dict) else None
    own = parse_fields(with_size_table(raw, path.parent)[0], other_keys=_STRUCTURE)
    if "trace" in own:
        own["trace"] = os.path.join(path.parent, os.path.expanduser(own["trace"]))
    fields = override(override(preset_fields(str(entry["preset"])) if entry.get("preset") else {}, defaults), own)
    if entry.get("tables") is not None:
        fields |= _columns(_entries(entry["tables"], "tables"), "table", fields)
    if features is not None:
        fields = override(fields, _feature_fields(_entries(features, "features"), fields))
    return fields


def _entries(value: Any, key: str) -> list[dict[str, Any]]:
    """A list of tables of keys, or a table of them by name."""
    if isinstance(value, dict) and all(isinstance(item, dict | None) for item in value.values()):
        value = [{"name": name} | (item or {}) for name, item in value.items()]
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{key}: {brief(value)} is not a list of entries with keys")
    return [{str(name).replace("-", "_"): item for name, item in entry.items()} for entry in value]


def _columns(entries: list[dict[str, Any]], per: str, fields: Fields, extra: tuple[str, ...] = ()) -> Fields:
    """Entries turned into one list for each field. What an entry leaves out comes from the workload's own value."""
    keys = [name for name, setting in SETTINGS.items() if setting.per == per]
    names = [entry.get("name", f"{per[0]}{number}") for number, entry in enumerate(entries)]
    columns: Fields = {f"{per}_names": listed(label)(names)}
    if len(set(columns[f"{per}_names"])) < len(names):
        raise UserError(f"two {per}s have the same name, in {brief(names)}")
    for name, entry in zip(names, entries, strict=True):
        for key in entry.keys() - {"name", *keys, *extra}:
            raise UserError(
                f"{per} {name}: {key!r} is not a key of a {per}. {suggestion(key, ['name', *keys, *extra])}"
            )
    for key in (key for key in keys if any(key in entry for entry in entries)):
        inherited = fields.get(key, getattr(Workload, key))
        column = []
        for number, (name, entry) in enumerate(zip(names, entries, strict=True)):
            with blaming(f"{per} {name}: {key}"):
                column += SETTINGS[key].parse([entry.get(key, inherited[number % len(inherited)])])
        columns[key] = tuple(column)
    return columns


def _feature_fields(entries: list[dict[str, Any]], fields: Fields) -> Fields:
    columns: Fields = _columns(entries, "feature", fields, extra=("table", "batch_sizes")) | {"features": len(entries)}
    names = columns["feature_names"]
    if any("batch_sizes" in entry for entry in entries):
        if lacking := [name for name, entry in zip(names, entries, strict=True) if "batch_sizes" not in entry]:
            raise UserError(f"feature {lacking[0]} has no batch_sizes, though other features have")
        columns |= parse_fields({"batch_sizes": [listed(plain)(entry["batch_sizes"]) for entry in entries]})
    if any("table" in entry for entry in entries) or set(names) <= set(fields.get("table_names", ())):
        tables = fields.get("table_names", ())
        chosen = [
            _table_number(name, entry.get("table", name), tables) for name, entry in zip(names, entries, strict=True)
        ]
        if unread := [table for number, table in enumerate(tables) if number not in chosen]:
            raise UserError(f"no feature reads table {unread[0]}")
        columns["feature_tables"] = tuple(chosen)
    return columns


def _table_number(feature: str, table: Any, tables: tuple[str, ...]) -> int:
    if str(table) in tables:
        return tables.index(str(table))
    if str(table).isdecimal():
        return int(table)
    raise UserError(f"feature {feature}: there is no table {brief(table)}. {suggestion(str(table), tables)}")
