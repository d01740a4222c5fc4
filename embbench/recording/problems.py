"""A capture's trouble is logged and listed, and never raised into the job."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_log = logging.getLogger("embbench")
_MOST_PROBLEMS = 100


class Problems:
    def __init__(self, listed: list[str]) -> None:
        self.listed = listed

    def report(self, problem: str) -> None:
        if problem not in self.listed and len(self.listed) < _MOST_PROBLEMS:
            self.listed.append(problem)
            _log.warning("embbench.capture %s", problem)

    def report_error(self, what: str, error: Exception) -> None:
        """The job's signal handlers run in the middle of our code. What they raise is the job's."""
        if any(_is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
        self.report(f"{what}: {error}")

    @contextmanager
    def reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report_error(what, error)


def _is_signal_handler(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupted, which is also its caller."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]  # *arguments
    return frame.f_back is not None and any(value is frame.f_back for value in values)
