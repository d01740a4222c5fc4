"""Says once, with a count, what many cases have to say."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_NAMED = 3
_FIGURE = re.compile(r"\d[\d,]*\.\d+x|[-+]\d+%|\d[\d,]* of \d[\d,]* samples")


def folded(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """`remarks` are case ids and texts. Those that differ only in a measured figure fold too."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for case_id, text in remarks:
        alike[_FIGURE.sub("", text)][case_id] = text
    lines = []
    for texts in alike.values():
        worst_first = sorted(texts, key=lambda case_id: -_figure(texts[case_id]))
        at_worst = ", at worst" if len(set(texts.values())) > 1 else ""
        lines.append(f"{named(worst_first)}{at_worst}: {texts[worst_first[0]]}")
    return lines


def named(case_ids: Sequence[str]) -> str:
    if len(case_ids) <= _NAMED:
        return ", ".join(case_ids)
    return f"{len(case_ids):,} cases ({case_ids[0]} and others)"


def _figure(text: str) -> float:
    figure = _FIGURE.search(text)
    digits = re.search(r"[\d,.]+", figure[0]) if figure else None
    return float(digits[0].replace(",", "")) if digits else 0.0
