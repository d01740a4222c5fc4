"""Says once, with a count, what many cases have to say."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from embbench.notes.note import Note
from embbench.units import listed

_NAMED = 3
_LONGEST_NAMES = 70


def folded(notes: Iterable[tuple[str, Note]]) -> list[str]:
    """A line for each kind of note, given with its case's id. The largest speaks for its kind."""
    by_kind: dict[tuple[str, str | None, str], dict[str, Note]] = defaultdict(dict)
    for case_id, note in sorted(notes, key=lambda pair: -pair[1].size):
        by_kind[note.kind, note.side, "" if note.size else note.text].setdefault(case_id, note)
    lines = []
    for by_case in by_kind.values():
        first_id, (largest, *others) = next(iter(by_case)), by_case.values()
        cases = named(list(by_case))
        if any(note != largest for note in others):
            cases = f"{first_id} (the worst of {len(by_case):,} cases)"
        side = f", in {largest.side} only" if largest.side else ""
        lines.append(f"{cases}{side}: {largest.text}")
    return lines


def named(case_ids: Sequence[str]) -> str:
    is_short = len(case_ids) <= _NAMED and len("".join(case_ids)) <= _LONGEST_NAMES
    if is_short or len(case_ids) <= 2:
        return listed(case_ids)
    return f"{case_ids[0]} and {len(case_ids) - 1:,} other cases"
