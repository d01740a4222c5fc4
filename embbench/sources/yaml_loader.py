"""YAML as plain data.

Every scalar stays text for its field's own parser, so that `no` is a name and `010` is ten.
No tag constructs anything. The loaders of PyYAML and ruamel.yaml are not used, as they first build
a node for every scalar, and a matrix at the limit of cells would then take gigabytes.
"""

from collections.abc import Iterator
from typing import Any

import yaml

from embbench.errors import UserError

_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null")
_MERGE_KEY = "<<"


def load_yaml(text: str) -> Any:
    """Raises ValueError for what is not YAML, and RecursionError for very deep nesting."""
    try:
        events = yaml.parse(text, _BaseLoader)
        documents = [
            _value(next(events), events, {})
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml's own limit
            raise RecursionError from None
        raise ValueError(str(error)) from None
    if len(documents) != 1:
        raise UserError(f"it holds {len(documents)} YAML documents, not one")
    return documents[0]


def _value(first: Any, events: Iterator[Any], anchors: dict[str, Any]) -> Any:
    """The value that starts with the event `first`, and ends somewhere in `events`."""
    if isinstance(first, yaml.AliasEvent):
        if first.anchor not in anchors:
            raise ValueError(f"the alias {first.anchor!r} has no anchor before it")
        return anchors[first.anchor]
    value: Any
    if isinstance(first, yaml.ScalarEvent):
        value = None if first.value in _NULLS else first.value
    else:
        value = []
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            value.append(_value(event, events, anchors))
        if isinstance(first, yaml.MappingStartEvent):
            value = _mapping(value[::2], value[1::2])
    if first.anchor:
        anchors[first.anchor] = value
    return value


def _mapping(keys: list[Any], values: list[Any]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(keys, values, strict=True):
        if not isinstance(key, str):
            raise ValueError("a key is not a plain word")
        if key in mapping:
            raise UserError(f"the key {key!r} is given twice")
        mapping[key] = value
    merged = mapping.pop(_MERGE_KEY, [])
    for parent in merged if isinstance(merged, list) else [merged]:
        if not isinstance(parent, dict):
            raise ValueError(f"{_MERGE_KEY} can only merge a mapping")
        mapping = parent | mapping
    return mapping
