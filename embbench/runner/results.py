"""The tasks of a run, from when they are planned until their cases are in its report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Literal

from embbench.analysis.summary import summarise
from embbench.analysis.times import process_medians
from embbench.errors import UserError
from embbench.launch.workers import (
    CALL_FAILURES,
    Client,
    T,
    Worker,
    WorkerError,
    WorkerKilledError,
    WorkerTimeoutError,
    remote,
)
from embbench.notes import RunNote, sentences
from embbench.report.records import Case, Report
from embbench.worker.messages import DeviceFacts, Measurements, Membership, PlannedCase, Task
from embbench.workload.byte_counts import Need
from embbench.workload.shared import shared

SideName = Literal["base", "head"]

_MOST_REASONS = 5
# The profiler keeps every operator, and FBGEMM's CPU VBE calls several for each bag.
_LONGEST_PROFILED_CPU_CALL_US = 1e6
_IMPORTED_BY_THE_PROFILER = "torch._inductor"  # which takes a second


class PlannedTask:
    """A task, the client whose workers measure it, and its cases."""

    def __init__(
        self,
        task: Task,
        client: Client,
        surveyed: Mapping[str, PlannedCase],
        side: SideName | None = None,
    ) -> None:
        """`surveyed` has its cases among others, by id. `side` is its side in an `ab`."""
        self.task = task
        self.client = client
        self.cases = {phase: surveyed[task.case_id(phase)] for phase in task.phases}
        self.side = side

    @property
    def needs(self) -> list[Need]:
        return [case.need for case in self.cases.values() if case.is_open]

    @property
    def timed_phases(self) -> list[str]:
        return [phase for phase, case in self.cases.items() if case.record.is_timed]

    def open_among(self, phases: Sequence[str]) -> tuple[str, ...]:
        return tuple(phase for phase in phases if self.cases[phase].is_open)

    def with_batches(self) -> Task:
        """Its ids go along when it is sent to a worker, for as long as it is held."""
        return replace(self.task, workload=shared(self.task.workload))

    @contextmanager
    def worker(self, member: Membership | None = None) -> Iterator[Worker]:
        """A fresh one, which has begun to build the tables."""
        task = self.with_batches()  # held until the worker ends
        with self.client.worker(task.settings.timeout_s) as worker:
            worker.send(remote.open_bench, task, member)
            yield worker

    def profile(self, function: Callable[[Task, str, Any], T], phase: str, argument: object) -> T:
        """Calls one of the profiler's functions in a fresh worker."""
        if self.task.settings.device == "cpu":
            needed = self.timed_phases if phase == "backward" else [phase]  # as it needs a forward
            calls_us = (median(process_medians(self.cases[each].result())) for each in needed)
            if max(calls_us) > _LONGEST_PROFILED_CPU_CALL_US:
                raise UserError(
                    "a call takes over a second, and its trace might not fit in memory; "
                    "use smaller batches"
                )
            self.client.server.preload(_IMPORTED_BY_THE_PROFILER)
        task = self.with_batches()
        return self.client.call(task.settings.timeout_s, function, task, phase, argument)

    def answer(self, worker: Worker) -> Any:
        return worker.answer()

    def add(self, measurements: Measurements) -> None:
        for phase, measurement in measurements.items():
            self.cases[phase].measurements.append(measurement)
            if self.side == "base":
                self.cases[phase].has_failed_once = False

    def fail(self, phases: Sequence[str], error: Exception) -> None:
        """A failure that the kernel may not have caused counts only if it repeats. Until then the
        case stays open, and the process is to be tried again.

        Any failure of a base must repeat at once, since it lets head pass without being timed.
        """
        if self.side and isinstance(error, UserError):  # it is no commit's doing, so has no verdict
            raise error
        is_by_chance = isinstance(error, WorkerKilledError | WorkerTimeoutError)
        must_repeat = is_by_chance or self.side == "base"
        for phase in self.open_among(phases):
            case = self.cases[phase]
            if case.has_failed_once or not must_repeat:
                case.close("failed", str(error))
            case.has_failed_once = True


@dataclass
class Results:
    blank: Report  # all but the cases
    client: Client
    device: DeviceFacts
    tasks: list[PlannedTask]
    chose_the_device: bool  # under --device auto

    @property
    def cases(self) -> list[PlannedCase]:
        return [case for planned in self.tasks for case in planned.cases.values()]

    def records(self, status: str | None = None) -> list[Case]:
        """Without their times."""
        return [case.record for case in self.cases if status in (None, case.record.status)]

    def check_something_can_run(self) -> None:
        if self.records("ok"):
            return
        reasons = {case.reason: f"{case.id}: {case.reason}" for case in self.records()}
        said = list(reasons.values()) or sentences(self.blank.caveats)
        raise UserError("nothing can run. " + "; ".join(said[:_MOST_REASONS]))

    def check_has_not_failed(self, backend: str) -> None:
        for case in self.records("failed"):
            if case.backend == backend:
                raise UserError(f"{case.id} failed")

    @contextmanager
    def attempt(
        self, case_ids: Sequence[str], where: str, otherwise: RunNote, **facts: str
    ) -> Iterator[None]:
        """For a pass after the run. A kernel that is wrong, crashes or hangs fails these cases.
        If the pass cannot be made, or has no case to blame, it is left out with a note.
        """
        try:
            yield
        except CALL_FAILURES as error:
            if not (isinstance(error, WorkerError) and case_ids):
                self.blank.caveats.append(otherwise.note(0, reason=error, **facts))
                return
            for case in self.cases:
                if case.record.id in case_ids:
                    case.close("failed", f"{error} ({where})")

    def report(self, is_complete: bool = False) -> Report:
        """Every case that has a result so far."""
        cases = [case.result() for case in self.cases if case.measurements or not case.is_open]
        caveats = list(dict.fromkeys(self.blank.caveats))
        return summarise(replace(self.blank, complete=is_complete, cases=cases, caveats=caveats))
