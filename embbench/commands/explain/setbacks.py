"""What goes wrong in the passes that `explain` makes after its run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from embbench.analysis.summary import summarise
from embbench.launch.workers import CALL_FAILURES, WorkerError
from embbench.notes.note import Note
from embbench.notes.results import RunNote
from embbench.report.records import Case, Report


@dataclass
class Setbacks:
    notes: list[Note] = field(default_factory=list)
    wrong: dict[str, str] = field(default_factory=dict)  # reasons, by case id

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
            if isinstance(error, WorkerError) and case_ids:
                self.wrong |= dict.fromkeys(case_ids, f"{error} ({where})")
            else:
                self.notes.append(otherwise.note(0, reason=error, **facts))

    def applied_to(self, report: Report) -> Report:
        cases = [
            Case(case.id, case.workload, case.backend, case.phase, "failed", self.wrong[case.id])
            if case.id in self.wrong
            else case
            for case in report.cases
        ]
        caveats = list(dict.fromkeys(report.caveats + self.notes))
        return summarise(replace(report, cases=cases, caveats=caveats))
