"""A result's blocks by their role, so that each medium can put the answer where it is seen."""

from collections.abc import Sequence
from dataclasses import dataclass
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

    def answer_last(self) -> list[Block]:
        """For a terminal or a log, whose end is what stays in sight."""
        return [*self.background, *self.notes, *self.results, *self.conclusion]

    def answer_first(self) -> list[Block]:
        """For a page."""
        return [*self.conclusion, *self.results, *self.notes, *self.background]
