"""Lists: without repeats, in groups, and as a sentence names them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


Key = TypeVar("Key")


def distinct(items: Iterable[T]) -> list[T]:
    """Each once, in the order of their first use."""
    return list(dict.fromkeys(items))


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def listed(items: Iterable[object], plural: str = "", most: int = 3) -> str:
    """As "a, b and c", with each named once. With a `plural`, more than a few are only counted."""
    names = distinct(map(str, items))
    if plural and not 0 < len(names) <= most:
        return f"{len(names):,} {plural}"
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def listed_up_to(items: Iterable[object], most: int = 4) -> str:
    """As "a, b and 7 more"."""
    names = distinct(items)
    if len(names) > most:
        names[most:] = [f"{len(names) - most:,} more"]
    return listed(names)


def first_few(items: Sequence[object], most: int = 5) -> str:
    """As "1, 2, 3, ...", for a list whose length is said beside it or does not matter."""
    more = ", ..." if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def by_number(name: object) -> str:
    """A sort key under which "rank2" comes before "rank10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name))
