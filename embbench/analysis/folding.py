"""Says once, with a count, what many cases have to say."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from embbench.notes.note import Note

_NAMED = 3


def folded(notes: Iterable[tuple[str, Note]]) -> list[str]:
    """A line for each kind of note, given with its case's id. The largest speaks for its kind."""
    by_kind: dict[tuple[str, str | None, str], dict[str, Note]] = defaultdict(dict)
    for case_id, note in sorted(notes, key=lambda pair: -pair[1].size):
        by_kind[note.kind, note.side, "" if note.size else note.text].setdefault(case_id, note)
    lines = []
    for by_case in by_kind.values():
        largest, *others = by_case.values()
        worst = ", in the worst of them" if any(note != largest for note in others) else ""
        side = f" in {largest.side}" if largest.side else ""
        lines.append(f"{named(list(by_case))}{side}{worst}: {largest.text}")
    return lines


def named(case_ids: Sequence[str]) -> str:
    if len(case_ids) <= _NAMED:
        return ", ".join(case_ids)
    return f"{len(case_ids):,} cases ({case_ids[0]} and others)"
