"""Parsers for one field's value, whether it was typed after a flag or read from a file."""

import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, TypeVar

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


def number(low: float = 0, high: float = MAX_COUNT) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        with suppress(ValueError):  # by way of text, True is no number
            if low <= (parsed := float(str(value := plain(value)))) <= high:
                return parsed
        raise UserError(f"{brief(value)} is not a number from {low:g} to the limit of {high:,}")

    return parse


def whole(low: int = 0, high: int = MAX_COUNT) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if type(value) is int and low <= value <= high:  # far quicker in a large matrix
            return value
        with suppress(ArithmeticError):  # a float would round a large seed
            if low <= (parsed := Decimal(str(value := plain(value)))) <= high and parsed % 1 == 0:
                return int(parsed)
        raise UserError(f"{brief(value)} is not a whole number from {low} to the limit of {high:,}")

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


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """A name that repeats is numbered from its second use on."""
    uses = Counter[str]()
    numbered = []
    for name in names:
        uses[name] += 1
        numbered.append(name if uses[name] == 1 else f"{name}.{uses[name]}")
    return tuple(numbered)


def dotted(*parts: str | None) -> str:
    """A name from those of its parts that are not empty."""
    return ".".join(filter(None, parts))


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
            if (value := value.strip()).startswith("["):  # a name such as item[0:8] only ends so
                value = value.strip("[]")
            value = [item.strip() for item in value.split(",")]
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
    if not text.lstrip().startswith("["):
        rows = [row.split(",") for row in text.strip().removesuffix(";").split(";")]
        return rows if ";" in text else rows[0]
    try:
        return json.loads(re.sub(r",\s*]", "]", text))
    except (ValueError, RecursionError):
        raise UserError(f"{brief(text)} is not a matrix such as [[1,2],[3,4]] or 1,2;3,4") from None


def matrix(value: Any, *, may_be_zero: bool = False) -> Matrix:
    """Batch sizes with a row per feature and a column per rank. A flat list is one rank."""
    # An array becomes lists only once its rows are counted, since those take far more memory.
    given = listed(lambda row: row)(_matrix_text(value) if isinstance(value, str) else value)
    check_cells(len(given), max(map(_length, given)))
    rows, parse_row = list[tuple[int, ...]](), listed(whole(), most=MAX_CELLS)
    for feature, row in enumerate(given):
        with blaming(f"feature {feature}"):
            rows.append(parse_row(row))
        if len(rows[-1]) != len(rows[0]):
            raise UserError(
                f"the matrix is ragged: feature {feature} has {counted(len(rows[-1]), 'rank')}, "
                f"but feature 0 has {len(rows[0])}"
            )
    check_bags(bags := sum(map(sum, rows)))
    if not (bags or may_be_zero):
        raise UserError("every batch size is zero, so there is no work")
    return tuple(rows)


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
    if (word := str(value).strip().lower()) in ("typical", "worst"):
        return word
    with suppress(UserError):
        return whole()(value)
    raise UserError(f"{brief(value)} is none of typical, worst and a step's number")
