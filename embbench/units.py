"""Quantities as people read them."""

import math


def significant(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, and never an exponent."""
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(decimals, 9)}f}"


def figure(value: float) -> str:
    """A mean or a percentile."""
    return significant(value, 4)


def times(ratio: float) -> str:
    return f"{significant(ratio)}x"


def percent(share: float) -> str:
    return f"{significant(share * 100)}%"


def change(ratio: float) -> str:
    """A time over another one, as "12.5% slower"."""
    if ratio >= 2:
        return f"{times(ratio)} as slow"
    if ratio <= 0.5:
        return f"{times(1 / ratio)} as fast"
    return f"{abs(ratio - 1):.1%} {'slower' if ratio >= 1 else 'faster'}"


def _scaled(value: float, units: list[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:  # any more would round to 1,000
            return f"{significant(value)} {unit}".rstrip()
        value /= 1000
    return f"{significant(value)} {units[-1]}"


def duration(microseconds: float) -> str:
    return _scaled(microseconds, ["us", "ms", "s"])


def size(count_bytes: float) -> str:
    if count_bytes < 1000:
        return f"{count_bytes:.0f} B"
    return _scaled(count_bytes, ["B", "kB", "MB", "GB", "TB", "PB"])


def rate(per_second: float) -> str:
    return _scaled(per_second, ["", "k", "M", "G"])


def counted(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"
