"""A result's blocks by their role, so that each medium can put the answer where it is seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from embbench.render.blocks import Block, Text

Row = dict[str, Any]  # of a result as CSV, or as a frame


@dataclass(frozen=True)
class View:
    results: Sequence[Block]
    conclusion: Sequence[Text] = ()
    notes: Sequence[Text] = ()  # that qualify the results
    background: Sequence[Block] = ()
    title: str = ""
    verdict: Sequence[Text] = ()  # of a gate: a page's first line, and a log's last
    fits_a_screen: bool = False  # so its conclusion stays in sight at the top

    def answer_last(self) -> list[Block]:
        """For a terminal or a log, whose end is what stays in sight."""
        notes = [replace(note, is_footnote=True) for note in self.notes]
        if self.fits_a_screen:
            return [*self.conclusion, *self.results, *notes, *self.background]
        return [*self.background, *self.results, *notes, *self.conclusion, *self.verdict]

    def answer_first(self) -> list[Block]:
        """For a page."""
        return [*self.verdict, *self.conclusion, *self.results, *self.notes, *self.background]
