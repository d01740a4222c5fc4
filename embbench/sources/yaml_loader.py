"""YAML as plain data.

Every scalar stays text for its field's own parser, so that `no` is a name and `010` is ten.
No tag constructs anything.
"""

from typing import Any

import yaml
from yaml.composer import Composer

from embbench.errors import UserError

_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null")
_MERGE_KEY = "<<"


def load_yaml(text: str) -> Any:
    """Raises ValueError for what is not YAML, and RecursionError for very deep nesting."""
    try:
        documents = list(yaml.load_all(text, _Loader))
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml's own limit
            raise RecursionError from None
        raise ValueError(str(error)) from None
    if len(documents) != 1:
        raise UserError(f"it holds {len(documents)} YAML documents, not one")
    return documents[0]


class _Loader(_BaseLoader, Composer):  # type: ignore[misc]
    # On deep nesting the C composer overflows the stack, where Python's raises RecursionError.
    check_node = Composer.check_node
    get_node = Composer.get_node

    def __init__(self, text: str) -> None:
        _BaseLoader.__init__(self, text)
        Composer.__init__(self)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be reused; PyYAML does not
        return super().compose_node(parent, index)

    def construct_scalar(self, node: yaml.ScalarNode) -> Any:
        return None if node.value in _NULLS else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in self.construct_pairs(node):
            if not isinstance(key, str):
                raise ValueError("a key is not a plain word")
            if key in mapping:
                raise UserError(f"the key {key!r} is given twice")
            mapping[key] = value
        merged = mapping.pop(_MERGE_KEY, [])
        parents = merged if isinstance(merged, list) else [merged]
        for parent in parents:
            if not isinstance(parent, dict):
                raise ValueError(f"{_MERGE_KEY} can only merge a mapping")
            mapping = parent | mapping
        return mapping
