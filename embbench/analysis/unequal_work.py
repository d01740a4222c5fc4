"""Where cases that are set against each other did different work."""

from collections.abc import Iterable, Sequence

from embbench.notes.note import Note, sentences
from embbench.notes.results import ComparisonNote
from embbench.report.records import Case


def unequal_work(groups: Iterable[Sequence[Case]], compared: str) -> list[Note]:
    """One note on the work that only some cases of a group do, or none."""
    differences = []
    for group in groups:
        timed = [case for case in group if case.is_timed]
        kinds = [{note.kind for note in case.extra_work} for case in timed]
        shared = set.intersection(*kinds) if kinds else set()
        differences += [
            note for case in timed for note in case.extra_work if note.kind not in shared
        ]
    if not differences:
        return []
    clauses = "; ".join(sentences(differences))
    return [ComparisonNote.UNEQUAL_WORK.note(compared=compared, differences=clauses)]
