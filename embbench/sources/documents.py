"""TOML, YAML and JSON files as plain data, within limits."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from embbench.errors import UserError
from embbench.textfile import read_text
from embbench.workload.values import MAX_CELLS

MAX_TEXT_BYTES = 256 * 10**6
MAX_NESTING = 32
_MAX_VALUES = 4 * MAX_CELLS
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"


def read_document(path: Path) -> Any:
    return parse_document(read_text(path, MAX_TEXT_BYTES), path.suffix.lower())


def parse_document(text: str, suffix: str) -> Any:
    if not text.strip():
        raise UserError("the file is empty")
    kind = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}.get(suffix, "JSON")
    try:
        document = tomllib.loads(text) if kind == "TOML" else _yaml(text) if kind == "YAML" else _json(text)
        if _count_values(document, 0, {}) > _MAX_VALUES:
            raise UserError(f"it expands to more than the limit of {_MAX_VALUES:,} values")
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"it is not valid {kind}: {' '.join(str(error).split())}") from None
    return document


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise UserError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _yaml(text: str) -> Any:
    """Every scalar stays text for the field's own parser, so that `no` is a name and `010` is ten."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return _merged(YAML(typ="base", pure=True).load(text), {})
    except YAMLError as error:
        raise ValueError(str(error).split("To suppress")[0]) from None


def _merged(node: Any, done: dict[int, Any]) -> Any:
    """Apply merge keys and nulls, once for each node however often it is aliased."""
    if not isinstance(node, dict | list):
        return None if node in ("", "~", "null") else node
    if id(node) not in done:
        if isinstance(node, list):
            done[id(node)] = [_merged(item, done) for item in node]
        else:
            own = {key: _merged(value, done) for key, value in node.items()}
            parents = own.pop("<<", [])
            for parent in parents if isinstance(parents, list) else [parents]:
                own = dict(parent or {}) | own
            done[id(node)] = own
    return done[id(node)]


def _count_values(node: Any, depth: int, counted: dict[int, int]) -> int:
    if depth > MAX_NESTING:
        raise UserError(_TOO_DEEP)
    if id(node) not in counted:
        items = node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
        nested = (_count_values(item, depth + 1, counted) for item in items if isinstance(item, dict | list))
        counted[id(node)] = len(items) + sum(nested)
    return counted[id(node)]
