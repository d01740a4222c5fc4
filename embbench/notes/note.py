"""A note is a fact that qualifies a figure. Code goes by its kind, and never by its words."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Note:
    kind: str
    text: str
    # How large the effect is. Where many cases have a note of one kind, the largest is shown.
    size: float = 0.0
    side: str | None = None  # in a comparison, if only "base" or only "head" has it


class Wording(Enum):
    """A member's name is a kind of note, and its value is the sentence with places for facts."""

    @property
    def kind(self) -> str:
        return self.name.lower().replace("_", "-")

    def note(self, size: float = 0.0, **facts: object) -> Note:
        return Note(self.kind, self.value.format(size=size, **facts), round(size, 4))


def untyped(text: str) -> Note:
    """A sentence from a stored file that does not say its kind."""
    return Note("other", text)


def sentences(notes: Iterable[Note]) -> list[str]:
    return list(dict.fromkeys(note.text for note in notes))
