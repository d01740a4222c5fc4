"""How the runner tells its caller what is going on."""

from typing import Protocol

from embbench.render.blocks import Tone


class Advance(Protocol):
    def __call__(self, stage: str, detail: str, share_done: float) -> None: ...


class Progress:
    """Says nothing. The CLI's subclass prints."""

    def say(self, message: str, tone: Tone = "plain") -> None:
        """A line for the user."""

    def fail(self, message: str) -> None:
        """An error that cannot be raised, since other ranks still wait for this one."""

    def warn_early(self, warning: str) -> None:
        """A warning that the result will hold too."""

    def begin(self, doing: str) -> None:
        """Work of unknown length, which is mentioned only if it lasts."""

    def advance(self, stage: str, detail: str, share_done: float) -> None:
        """What starts now, such as "round 2 of 5" and a case id."""

    def end_stage(self) -> None:
        """Nothing is being measured any more."""
