"""Text files: TOML, YAML and JSON as plain data within limits, and logs as plain text."""

import json
import re
import string
import tomllib
from collections.abc import Sequence
from typing import Any

from embbench.errors import UserError
from embbench.workload.values import MAX_CELLS, MAX_FEATURES

MAX_TEXT_BYTES = 256 * 10**6
MAX_NESTING = 32
KIND_BY_SUFFIX = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}
_MAX_VALUES = 4 * MAX_CELLS
_MAX_LISTS = MAX_CELLS // 4
_SEPARATORS = (string.whitespace + ",;:=[]{}-").encode()
_AS_WORDS = bytes(ord(" " if byte in _SEPARATORS else "w") for byte in range(256))
_IN_A_ROW_OF_NUMBERS = (string.whitespace + string.digits + ",.-").encode()


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", text)


def parse_document(text: str, suffix: str) -> Any:
    if not text.strip():
        raise UserError("the file is empty")
    kind = KIND_BY_SUFFIX.get(suffix, "JSON")
    _check_unparsed(text.encode(), kind)
    try:
        document = _parse(text, kind)
        if _count_values(document, 0, {}) > _MAX_VALUES:
            raise UserError(f"it expands to more than the limit of {_MAX_VALUES:,} values")
    except RecursionError:
        raise UserError(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"it is not valid {kind}: {' '.join(str(error).split())}") from None
    return document


def _check_unparsed(content: bytes, kind: str) -> None:
    """Parsing millions of values takes minutes and gigabytes, so they are counted in the text."""
    words = content.translate(_AS_WORDS).count(b" w")
    if kind != "JSON" and words > MAX_CELLS:
        raise UserError(f"it has {words:,} values, above the limit of {MAX_CELLS:,} for {kind}")
    if words > _MAX_VALUES:
        raise UserError(f"it has {words:,} values, above the limit of {_MAX_VALUES:,}")
    # With the numbers gone, each row of a matrix is [], also where YAML starts it with two dashes.
    skeleton = content.replace(b"- - ", b"[]").translate(None, _IN_A_ROW_OF_NUMBERS)
    if b"[]" * (MAX_FEATURES + 1) in skeleton:
        raise UserError(f"a matrix has more rows than the limit of {MAX_FEATURES:,} features")
    if (lists := skeleton.count(b"[") + skeleton.count(b"{")) > _MAX_LISTS:
        raise UserError(f"it has {lists:,} lists and objects, above the limit of {_MAX_LISTS:,}")


def _parse(text: str, kind: str) -> Any:
    if kind == "TOML":
        return tomllib.loads(text)
    if kind == "YAML":
        from embbench.sources.yaml_loader import load_yaml  # only YAML files pay for the import

        return load_yaml(text)
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise UserError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _count_values(node: Any, depth: int, counted: dict[int, int]) -> int:
    """`counted` remembers each node, so that YAML's aliases are counted without being expanded."""
    if depth > MAX_NESTING:
        raise RecursionError
    if not isinstance(node, dict | list):
        return 0
    if id(node) not in counted:
        items = node.values() if isinstance(node, dict) else node
        is_flat = {dict, list}.isdisjoint(map(type, items))  # far quicker on a long row of numbers
        nested = [] if is_flat else [item for item in items if isinstance(item, dict | list)]
        below = sum(_count_values(item, depth + 1, counted) for item in nested)
        counted[id(node)] = len(items) + below
    return counted[id(node)]
