"""Parsers for one field's value, whether it was typed after a flag or read from a file."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar, cast

from embbench.errors import UserError, blaming, brief, suggestion
from embbench.units import counted

T = TypeVar("T")
Matrix = tuple[tuple[int, ...], ...]

MAX_FEATURES = 2**17
MAX_CELLS = 2**24
MAX_CELLS_OF_ALL_BATCHES = 4 * MAX_CELLS  # where each has a matrix of its own
MAX_COUNT = 2**40
MAX_BAGS = 2**56  # in one batch, so that no sum of them overflows


def plain(value: Any) -> Any:
    """Tensors and arrays, 0-d ones too, as Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _length(value: Any) -> int:
    """How many values there are, known without splitting a text or unpacking an array."""
    if isinstance(value, str):
        return value.count(",") + 1
    if hasattr(value, "shape"):
        return int(math.prod(value.shape))
    return len(value) if isinstance(value, list | tuple) else 1


def _check_length(length: int, most: int) -> None:
    if length > most:
        raise UserError(f"the list has {length:,} values, above the limit of {most:,}")


def _as_number(value: Any) -> int | float:
    value = plain(value)
    if isinstance(value, str):
        for convert in (int, float):
            try:
                value = convert(value)
                break
            except ValueError:
                continue
    is_numeric = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_numeric or value != value:  # NaN; math.isnan would overflow on a huge integer
        raise UserError(f"{brief(value)} is not a number")
    return cast(int | float, value)


def number(low: float = 0, high: float = MAX_COUNT) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        parsed = _as_number(value)
        if parsed < low:
            fault = "negative" if low == 0 else f"below the minimum of {low:g}"
            raise UserError(f"{brief(parsed)} is {fault}")
        if parsed > high:
            raise UserError(f"{brief(parsed)} is above the limit of {high:,}")
        return float(parsed)

    return parse


def whole(low: int = 0, high: int = MAX_COUNT) -> Callable[[Any], int]:
    in_range = number(low, high)

    def parse(value: Any) -> int:
        if type(value) is int and low <= value <= high:
            return value
        parsed = _as_number(value)
        if in_range(parsed) != math.floor(parsed):
            raise UserError(f"{brief(parsed)} is not a whole number")
        return int(parsed)

    return parse


def choice(*options: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in options:
            raise UserError(f"{brief(value)} is not known. {suggestion(word, options)}")
        return word

    return parse


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise UserError(f"{brief(value)} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def label(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise UserError(f"{brief(value)} is not a name")
    # Under an ASCII locale, Python hands over UTF-8 in arguments and file names as lone surrogates.
    text = re.sub(
        "[\udc80-\udcff]+", lambda raw: os.fsencode(raw[0]).decode(errors="replace"), str(value)
    )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise UserError(f"{brief(value)} holds a control character")
    return text


def distinct_names(names: list[str]) -> list[str]:
    """A name that repeats is numbered from its second use on."""
    uses: dict[str, int] = {}
    distinct = []
    for name in names:
        uses[name] = uses.get(name, 0) + 1
        distinct.append(name if uses[name] == 1 else f"{name}.{uses[name]}")
    return distinct


def listed(
    parse: Callable[[Any], T], *, may_be_empty: bool = False, most: int = MAX_FEATURES
) -> Callable[[Any], tuple[T, ...]]:
    """One value, a list, or comma-separated text."""

    def parse_all(value: Any) -> tuple[T, ...]:
        # A two-dimensional array is a list of lists, each with a limit of its own.
        is_nested = getattr(value, "ndim", 1) > 1
        _check_length(len(value) if is_nested else _length(value), most)
        value = list(value) if is_nested else plain(value)
        if isinstance(value, str):
            value = [item.strip() for item in value.strip().strip("[]").split(",")]
        items = value if isinstance(value, list | tuple) else [value]
        if not items and not may_be_empty:
            raise UserError("the list is empty")
        return tuple(map(parse, items))

    return parse_all


def ranges(high: int) -> Callable[[Any], tuple[int, ...]]:
    """Distinct numbers, written as 0-9,42."""

    def span(item: Any) -> range:
        first, _, last = str(item).partition("-")
        parse = whole(0, high)
        span = range(parse(first), parse(last or first) + 1)
        if not span:
            raise UserError(f"{brief(item)} runs backwards")
        return span

    def parse_all(value: Any) -> tuple[int, ...]:
        spans = listed(span)(value)
        _check_length(sum(map(len, spans)), MAX_FEATURES)
        numbers = list(chain.from_iterable(spans))
        # A stored list repeats a feature whose table has two column shards on one rank.
        return tuple(dict.fromkeys(numbers) if isinstance(value, str) else numbers)

    return parse_all


def features(value: Any) -> tuple[int | str, ...]:
    """Numbers and ranges of them, or else names."""
    items = listed(label)(value)
    is_numbers = all(re.fullmatch(r"-?\d*(-\d+)?", item) for item in items)
    return ranges(MAX_FEATURES)(value) if is_numbers else tuple(dict.fromkeys(items))


def row_range(value: Any) -> tuple[int, int, int]:
    match listed(whole())(value):
        case first, end, rows if first <= end <= rows and rows:
            return first, end, rows
    raise UserError(f"{brief(value)} is not a first row, an end and a number of rows")


def _matrix_text(text: str) -> Any:
    features = max(1, text.count(";"), text.count("[") - 1)
    if _length(text) + text.count(";") > MAX_CELLS + 2 * features:  # rows may end with a comma
        raise UserError(f"it has more values than the limit of {MAX_CELLS:,} matrix cells")
    check_features(features)
    if text.lstrip().startswith("["):
        try:
            return json.loads(re.sub(r",\s*]", "]", text))
        except (ValueError, RecursionError):
            raise UserError(
                f"{brief(text)} is not a matrix such as [[1,2],[3,4]] or 1,2;3,4"
            ) from None
    if ";" in text:
        return [row.split(",") for row in text.strip().removesuffix(";").split(";")]
    return text.split(",")


def matrix(value: Any, *, may_be_zero: bool = False) -> Matrix:
    """Batch sizes with a row per feature and a column per rank. A flat list is one rank."""
    value = _matrix_text(value) if isinstance(value, str) else value
    _check_shape(value)
    value = plain(value)
    rows = [plain(row) for row in (value if isinstance(value, list | tuple) else [value])]
    rows = [row if isinstance(row, list | tuple) else [row] for row in rows]
    if not rows or not any(rows):
        raise UserError(f"{brief(value)} is empty")
    for feature, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise UserError(
                f"the matrix is ragged: feature {feature} has {counted(len(row), 'rank')}, "
                f"{brief(list(row))}, but feature 0 has {len(rows[0])}"
            )
    cells = tuple(_matrix_row(feature, row) for feature, row in enumerate(rows))
    bags = sum(map(sum, cells))
    check_bags(bags)
    if not may_be_zero and not bags:
        raise UserError(
            f"every batch size in {brief([list(row) for row in cells])} is zero, "
            "so there is no work"
        )
    return cells


def _check_shape(value: Any) -> None:
    """Checked before an array becomes lists, which take several times its memory."""
    if getattr(value, "shape", None):
        check_cells(value.shape[0], int(math.prod(value.shape[1:])))
    elif isinstance(value, list | tuple):
        check_features(len(value))
        check_cells(len(value), max(map(_length, value), default=0))


def _matrix_row(feature: int, row: Any) -> tuple[int, ...]:
    if all(type(cell) is int and 0 <= cell <= MAX_COUNT for cell in row):
        return tuple(row)
    cells = []
    for rank, cell in enumerate(row):
        with blaming(f"feature {feature}, rank {rank}"):
            cells.append(whole()(cell))
    return tuple(cells)


def check_features(features: int) -> None:
    if features > MAX_FEATURES:
        raise UserError(f"{features:,} features are above the limit of {MAX_FEATURES:,}")


def check_bags(bags: float) -> None:
    if bags > MAX_BAGS:
        raise UserError(f"a batch of {int(bags):,} bags is above the limit of {MAX_BAGS:,}")


def check_cells(features: int, ranks: int, matrices: int = 1) -> None:
    check_features(features)
    if features * ranks > MAX_CELLS:
        raise UserError(
            f"{features:,} features x {ranks:,} ranks is above the limit of {MAX_CELLS:,} matrix "
            "cells"
        )
    if matrices * features * ranks > MAX_CELLS_OF_ALL_BATCHES:
        raise UserError(
            f"{matrices:,} batches, each with its own matrix of {features:,} features x {ranks:,} "
            f"ranks, are above the limit of {MAX_CELLS_OF_ALL_BATCHES:,} cells; use fewer --batches"
        )


def step(value: Any) -> int | str:
    if str(value).strip().lower() in ("typical", "worst"):
        return str(value).strip().lower()
    try:
        return whole()(value)
    except UserError:
        raise UserError(f"{brief(value)} is none of typical, worst and a step's number") from None
