"""What goes wrong in the passes that `explain` makes after its run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from embbench.launch.workers import CALL_FAILURES, WorkerError
from embbench.notes.results import RunNote
from embbench.runner.results import Results


class Setbacks:
    """They go into the run's results, so that each pass skips what an earlier one found wrong."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.notes = results.blank.caveats
        self.wrong_backends: set[str] = set()

    @contextmanager
    def attempt(
        self, case_ids: Sequence[str], where: str, otherwise: RunNote, **facts: str
    ) -> Iterator[None]:
        """A kernel that is wrong, crashes or hangs fails these cases. If the pass cannot be made,
        or has no case to blame, it is left out with a note.
        """
        try:
            yield
        except CALL_FAILURES as error:
            if not (isinstance(error, WorkerError) and case_ids):
                self.notes.append(otherwise.note(0, reason=error, **facts))
                return
            for case in self.results.cases:
                if case.record.id in case_ids:
                    case.close("failed", f"{error} ({where})")
                    self.wrong_backends.add(case.record.backend)
