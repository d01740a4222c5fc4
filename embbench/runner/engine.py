"""The one way to a kernel's time.

A group is one fresh worker for each of some tasks that are timed against each other. In `run` that
is a single task, and in `ab` it is the two sides'. For each set of phases that share their
iterations, a group goes through two states, with its samples in between:

    VERIFYING  its workers build their tables and check the kernel, all at once
               then every other group is paused, and its workers take their samples in turns
    CHECKING   they check the timed calls, and the measurements are recorded

After the last set it is DONE. A worker that fails is ended with the rest of its group, and fresh
ones take the phases that are still open.

Most of a worker's life is not timed, so a few groups may be in those states at the same time.
"""

import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, cast

from embbench.launch.workers import CALL_FAILURES, P, T, Worker, remote, wait_for_any
from embbench.runner.results import PlannedTask
from embbench.worker.messages import Measurements
from embbench.worker.phases import PhaseGroup, phase_groups


class _State(Enum):
    VERIFYING = auto()
    CHECKING = auto()
    DONE = auto()


class _MemberFailedError(Exception):
    """The failure has been recorded."""


@dataclass(eq=False)
class Member:
    """One task's worker in a group, with the phases that it is measuring."""

    planned: PlannedTask
    worker: Worker
    phases: PhaseGroup

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.worker.send(function, *args, **kwargs)
        return cast(T, self.answer())

    def answer(self) -> Any:
        try:
            return self.planned.answer(self.worker)
        except CALL_FAILURES as error:
            self.planned.fail(self.phases, error)
            raise _MemberFailedError from None


@dataclass(eq=False)
class Group:
    tasks: Sequence[PlannedTask]
    phases: Sequence[str]
    process: int  # the number of this repetition, from 0
    take_turns: Callable[[list[Member]], None]
    announce: Callable[[str], None] = lambda doing: None  # as each case begins
    stage: str = ""  # such as "round 2 of 5"
    most_at_once: int = 1  # groups, with this one

    def __post_init__(self) -> None:
        self._waiting = deque(phase_groups(self.phases, self.tasks[0].task.settings))
        self._resources = ExitStack()
        self.workers: dict[PlannedTask, Worker] = {}

    def verify(self) -> None:
        """Begin the next phases that are still open."""
        while self._waiting and not any(task.open_among(self._waiting[0]) for task in self.tasks):
            self._waiting.popleft()
        if not self._waiting:
            self.close()
            self.state = _State.DONE
            return
        self._members = [
            Member(planned, self._worker(planned), phases)
            for planned in self.tasks
            if (phases := planned.open_among(self._waiting[0]))
        ]
        first = self._members[0]
        self.announce(f"Measuring {self.stage}: {first.planned.task.case_id(first.phases[0])}")
        for member in self._members:
            member.worker.restart_timeout()
            member.worker.send(remote.bench.verify, member.phases, self.process)
        self.state = _State.VERIFYING

    def _worker(self, planned: PlannedTask) -> Worker:
        if planned not in self.workers:
            self.workers[planned] = self._resources.enter_context(planned.worker())
        return self.workers[planned]

    def is_ready(self) -> bool:
        return all(member.worker.is_ready() for member in self._members)

    def go_on(self, others: Iterable[Worker]) -> None:
        """Wait for the present state to end, and enter the next."""
        try:
            answers = [member.answer() for member in self._members]
            if self.state is _State.VERIFYING:
                self._sample(others)
            else:
                self._record(answers)
        except _MemberFailedError:
            self.close()
            self.verify()

    def _sample(self, others: Iterable[Worker]) -> None:
        with paused(others):
            self.take_turns(self._members)
        # The last checks time the kernel too, so the members make them one after another.
        for member in self._members[:-1]:
            member.call(remote.bench.finish)
        self._members[-1].worker.send(remote.bench.finish)
        self.state = _State.CHECKING

    def _record(self, answers: list[Measurements]) -> None:
        """All members' samples are kept or none, so that process p of each is the same group."""
        for member, measurements in zip(self._members, answers, strict=True):
            for phase in member.phases:
                member.planned.add(phase, measurements[phase])
        self._waiting.popleft()
        self.verify()

    def close(self) -> None:
        while self.workers:  # so that they all free their memory at the same time
            self.workers.popitem()[1].signal(signal.SIGKILL)
        self._resources.close()


@contextmanager
def paused(workers: Iterable[Worker]) -> Iterator[None]:
    with ExitStack() as pauses:
        for worker in workers:
            pauses.enter_context(worker.paused())
        yield


def measure(groups: Iterable[Group]) -> None:
    """Starts the groups in order, each as soon as there is room for it."""
    waiting = deque(groups)
    running: list[Group] = []
    try:
        while waiting or running:
            if waiting and all(len(running) < each.most_at_once for each in (waiting[0], *running)):
                running.append(waiting.popleft())
                running[-1].verify()
            elif len(running) == 1:
                running[0].go_on(others=())
            else:
                wait_for_any(_workers(running))
                for group in filter(Group.is_ready, running):
                    group.go_on(_workers(other for other in running if other is not group))
            running = [group for group in running if group.state is not _State.DONE]
    finally:
        for group in running:
            group.close()


def _workers(groups: Iterable[Group]) -> list[Worker]:
    return [worker for group in groups for worker in group.workers.values()]
