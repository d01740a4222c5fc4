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
        document = (
            tomllib.loads(text)
            if kind == "TOML"
            else _yaml(text)
            if kind == "YAML"
            else _json(text)
        )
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
    """Built from the parser's events: every scalar stays text for the field's own parser, so that `no` is a name and
    `010` is ten; no tag constructs anything; and nesting is refused before it can exhaust a stack."""
    import yaml

    anchors: dict[str | None, Any] = {}
    open_nodes: list[tuple[Any, list[Any]]] = [(None, [])]
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event, []))
                if len(open_nodes) > MAX_NESTING:
                    raise UserError(_TOO_DEEP)
            elif isinstance(event, yaml.CollectionEndEvent):
                start, items = open_nodes.pop()
                anchors[start.anchor] = (
                    _mapping(items) if isinstance(event, yaml.MappingEndEvent) else items
                )
                open_nodes[-1][1].append(anchors[start.anchor])
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = None if event.value in ("", "~", "null") else event.value
                open_nodes[-1][1].append(anchors[event.anchor])
            elif isinstance(event, yaml.AliasEvent):
                open_nodes[-1][1].append(anchors[event.anchor])
    except yaml.YAMLError as error:
        raise (
            UserError(_TOO_DEEP) if "nesting depth" in str(error) else ValueError(str(error))
        ) from None
    except KeyError as error:
        raise ValueError(f"there is no anchor {error}") from None
    if len(documents := open_nodes[0][1]) != 1:
        raise UserError(f"it holds {len(documents)} YAML documents, not one")
    return documents[0]


def _mapping(items: list[Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("a key is not a plain word")
    own = _without_repeats(list(zip(items[::2], items[1::2], strict=True)))
    merged = own.pop("<<", [])
    for parent in merged if isinstance(merged, list) else [merged]:
        if not isinstance(parent, dict):
            raise ValueError("<< can only merge a mapping")
        own = parent | own
    return own


def _count_values(node: Any, depth: int, counted: dict[int, int]) -> int:
    if depth > MAX_NESTING:
        raise UserError(_TOO_DEEP)
    if id(node) not in counted:
        items = node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
        nested = (
            _count_values(item, depth + 1, counted)
            for item in items
            if isinstance(item, dict | list)
        )
        counted[id(node)] = len(items) + sum(nested)
    return counted[id(node)]
