"""The one way to a kernel's time.

A group is one fresh worker for each of some tasks that are timed against each other. In `run` that
is a single task, and in `ab` it is the two sides'. For each set of phases that share their
iterations, it goes through three states:

    verifying  its workers build their tables and check the kernel, all at once
    sampling   they take their samples in turns, while every other group is paused
    checking   they check the timed calls, and their measurements are recorded

A worker that fails is ended with the rest of its group, and fresh ones take the phases that are
still open.

Most of a worker's life is not timed, so a few groups may be verifying or checking at once.
"""

import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from embbench.launch.workers import CALL_FAILURES, Worker, remote, wait_for_any
from embbench.runner.results import PlannedTask
from embbench.worker.phases import PhaseGroup, phase_groups


class _MemberFailedError(Exception):
    """The failure has been recorded."""


@dataclass(eq=False)
class Member:
    """One task's worker in a group, with the phases that it is measuring."""

    planned: PlannedTask
    worker: Worker
    phases: PhaseGroup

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
        self._resources = ExitStack()
        self.workers: dict[PlannedTask, Worker] = {}

    def life(self, running: Iterable["Group"]) -> Iterator["Group"]:
        """Gives way whenever its workers have a long wait ahead."""
        for phases in phase_groups(self.phases, self.tasks[0].task.settings):
            while members := self._members(phases):
                try:
                    yield from self._verifying(members)
                    self._sampling(members, running)
                    yield from self._checking(members)
                    break
                except _MemberFailedError:
                    self.close()
        self.close()

    def _members(self, phases: PhaseGroup) -> list[Member]:
        members = []
        for planned in self.tasks[::-1] if self.process % 2 else self.tasks:  # who goes first
            if still_open := planned.open_among(phases):
                if planned not in self.workers:
                    self.workers[planned] = self._resources.enter_context(planned.worker())
                members.append(Member(planned, self.workers[planned], still_open))
        return members

    def _verifying(self, members: list[Member]) -> Iterator["Group"]:
        first = members[0]
        self.announce(f"Measuring {self.stage}: {first.planned.task.case_id(first.phases[0])}")
        for member in members:
            member.worker.restart_timeout()
            member.worker.send(remote.bench.verify, member.phases, self.process)
        yield self
        for member in members:
            member.answer()

    def _sampling(self, members: list[Member], running: Iterable["Group"]) -> None:
        with paused(_workers(group for group in running if group is not self)):
            self.take_turns(members)

    def _checking(self, members: list[Member]) -> Iterator["Group"]:
        answers = []
        for member in members:  # one after another, since the last checks time the kernel too
            member.worker.send(remote.bench.finish)
            yield self
            answers.append(member.answer())
        # All members' samples are kept or none, so that process p of each is the same group.
        for member, measurements in zip(members, answers, strict=True):
            member.planned.add(measurements)

    def is_ready(self) -> bool:
        return all(worker.is_ready() for worker in self.workers.values())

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
    running: dict[Group, Iterator[Group]] = {}  # each with the rest of its life
    try:
        while waiting or running:
            due = list(running)  # one that is alone waits for its workers itself
            if waiting and all(len(running) < each.most_at_once for each in (waiting[0], *running)):
                group = waiting.popleft()
                running[group], due = group.life(running), [group]
            elif len(running) > 1:
                wait_for_any(_workers(running))
                due = list(filter(Group.is_ready, running))
            for group in due:
                if next(running[group], None) is None:
                    del running[group]
    finally:
        for group in running:
            group.close()


def _workers(groups: Iterable[Group]) -> list[Worker]:
    return [worker for group in groups for worker in group.workers.values()]
