"""Sizes in JSON, as pandas or a person writes it, and in what Python prints."""

import ast
import difflib
import re
from typing import Any

from embbench.errors import UserError, brief
from embbench.sources.documents import parse_document
from embbench.sources.size_tables import words
from embbench.sources.size_tables.grid import ELIDED, parts
from embbench.sources.size_tables.words import is_a
from embbench.workload.spec import FIELDS

STARTS_A_LITERAL = re.compile(r"""\s*(\[\s*[-\[\d{"'(a-z]|{|([a-z]+\.)?(array|tensor)\()""")
_WRAPPER = re.compile(r"(\w+\.)?(array|tensor|u?int\d+|float\d+)")
_MOST_PRINTED_CHARACTERS = 4 * 10**6  # Python's parser takes a kilobyte for each number
_SPEC_KEYS = (
    *FIELDS,
    "batch_size_per_feature_per_rank",
    "tables",
    "workloads",
    "sweep",
    "backend",
    "phase",
)


def parse_literal(text: str, suffix: str) -> Any:
    if re.match(r'\s*{".*}\s*\n\s*{', text):  # JSON lines
        text = "[" + re.sub(r"}(?=\s*\n\s*{)", "},", text) + "]"
    try:
        return parse_document(text, ".json")
    except UserError:
        if len(text) > _MOST_PRINTED_CHARACTERS or (suffix == ".json" and "'" not in text):
            raise
    text = re.sub(r", grad_fn=<\w+>", "", text)
    if "," not in text:  # as print(array) leaves it
        text = re.sub(r"(?<=[\d.\]])(?=\s+[-\d.\[])", ",", text)
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise UserError(
            f"line {getattr(error, 'lineno', 1)}: it is neither JSON nor one printed array, "
            "tensor, list or dict"
        ) from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() as constant):
            return constant
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_value, items))
        case ast.Call(func=function, args=[data]) if _WRAPPER.fullmatch(ast.unparse(function)):
            return _value(data)
        case ast.Dict(keys=keys, values=items):
            names = [
                ast.unparse(key) if isinstance(key, ast.Tuple) else str(_value(key)) for key in keys
            ]
            if len(set(names)) < len(names):
                raise UserError(f"line {node.lineno}: a key of {brief(names)} is given twice")
            return dict(zip(names, map(_value, items), strict=True))
    written = "**" if node is None else ast.unparse(node)
    fault = ELIDED if written == "..." else f"{brief(written)} is not a number"
    raise UserError(f"line {getattr(node, 'lineno', 1)}: {fault}")


def is_table(document: dict[str, Any]) -> bool:
    """Whether an object is a table, and neither a spec nor a spec with a misspelt key."""
    if "data" in document and document.keys() & {"columns", "index", "schema"}:
        return True
    if not document or not all(isinstance(value, list | dict) for value in document.values()):
        return False
    if document.keys() & {"feature", "rank"} and len(document) > 1:
        return True
    keys = list(document)[:20]
    return not any(difflib.get_close_matches(key, _SPEC_KEYS, cutoff=0.85) for key in keys)


def rows_of(document: list[Any] | dict[str, Any]) -> list[list[str]]:
    """The rows that to_csv would write for what to_json wrote, in any of its orients."""
    if isinstance(document, list):
        if not all(isinstance(record, dict) for record in document):
            return [list(map(str, _listed(row))) for row in document]
        return _keyed_rows(dict(enumerate(document)))
    if "data" in document and "schema" in document:
        return rows_of(_listed(document["data"]))
    if "data" in document and document.keys() & {"columns", "index"}:
        data = _listed(document["data"])
        index = _listed(document.get("index", list(range(len(data)))))
        if len(index) != len(data):
            raise UserError(f"its index has {len(index)} labels for {len(data)} rows of data")
        titles = [_listed(title)[-1:] for title in _listed(document.get("columns", [0]))]
        header = [""] * len(_listed(index[0]) if index else ()) + [str(*title) for title in titles]
        rows = [_listed(label) + _listed(row) for label, row in zip(index, data, strict=True)]
        return [header, *(list(map(str, row)) for row in rows)]
    rows = _keyed_rows(document)
    has_levels = any(isinstance(value, list | dict) for value in document.values())
    if has_levels and all(label.isdecimal() for label in (*document, *rows[0][1:])):
        raise UserError(
            "its keys are all numbers, so either level could be the ranks; name the features, "
            "or call the ranks rank0, rank1 and so on"
        )
    has_names = any(words.is_text(row[-1]) for row in rows[1:])
    if has_names or any(is_a(f"feature|{words.RANK}|{words.STEP}", key) for key in document):
        return [list(column) for column in zip(*rows, strict=False)]  # its keys are columns
    return rows


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _keyed_rows(document: dict[Any, Any]) -> list[list[str]]:
    """A header, and a row for each key."""
    rows: list[list[str]] = []
    titles: dict[Any, Any] = {}
    for key, value in document.items():
        cells = value if isinstance(value, dict) else dict(enumerate(_listed(value)))
        labels = parts(str(key))
        if not rows:
            titles = cells
            rows.append([""] * len(labels) + list(map(str, titles)))
        if cells.keys() != titles.keys():
            raise UserError(
                f"{brief(key)} has sizes for {brief(list(cells))}, "
                f"but the first has {brief(list(titles))}"
            )
        rows.append(labels + [str(cells[title]) for title in titles])
    if any(len(parts(title)) > 1 for title in rows[0]) and len(rows) == 2:  # a MultiIndex
        return _keyed_rows(titles)
    return rows
