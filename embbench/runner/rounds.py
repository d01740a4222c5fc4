"""Measures in rounds of one fresh process a job, so that a slow minute is spread over all cases.

Most of a process's life is set-up and checks, which are not timed. So a few processes may run at
once. While one of them samples, the others are paused.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from embbench.launch.client import Client, Reply, Worker, WorkerError
from embbench.runner import benches
from embbench.runner.planning import Schedule
from embbench.runner.results import Results
from embbench.worker.messages import Job, Measurements, Membership, Service
from embbench.worker.phases import PhaseGroup

# Takes the stage, the detail and the share that is done.
Advance = Callable[[str, str, float], None]


class JobEndedError(WorkerError):
    """A failure after which no other case can run."""


class Team:
    """The workers that measure a case together. This one is a single worker."""

    def most_at_once(self, schedule: Schedule, job: Job) -> int:
        return schedule.most_at_once[job.workload.name, job.backend]

    def steady_errors(self, results: Results, job: Job) -> dict[str, float]:
        return results.steady_errors(job)

    def membership(self) -> AbstractContextManager[Membership | None]:
        return nullcontext()

    def collect(self, worker: Worker, reply: Reply[Measurements], job: Job) -> Measurements:
        return reply.result()


@dataclass(frozen=True)
class _Waiting:
    job: Job
    round: int
    share_done: float  # of the run, when this process starts


@dataclass(eq=False)
class _Running:
    process: _Waiting
    worker: Worker
    resources: ExitStack
    groups: list[PhaseGroup]  # the first is being measured
    is_alone: bool
    has_sampled: bool = False
    reply: Reply[Any] = field(init=False)


def run_rounds(client: Client, results: Results, team: Team, advance: Advance) -> None:
    try:
        _Rounds(client, results, team, advance).run()
    except JobEndedError:
        return
    results.complete = True


class _Rounds:
    def __init__(self, client: Client, results: Results, team: Team, advance: Advance) -> None:
        self._client = client
        self._results = results
        self._team = team
        self._advance = advance
        jobs, rounds = results.schedule.jobs, results.schedule.blank.settings.processes
        self._waiting = deque(
            _Waiting(job, number, (number + place / len(jobs)) / rounds)
            for number in range(rounds)
            for place, job in enumerate(jobs)
        )
        self._running: list[_Running] = []

    def run(self) -> None:
        with ExitStack() as self._resources:
            while self._waiting or self._running:
                while self._waiting and self._has_room_for(self._waiting[0].job):
                    self._start(self._waiting.popleft())
                if len(self._running) > 1:
                    self._client.wait_for_any([running.worker for running in self._running])
                for running in list(self._running):
                    self._go_on(running)

    def _has_room_for(self, job: Job) -> bool:
        jobs = [job, *(running.process.job for running in self._running)]
        return all(len(jobs) <= self._most_at_once(each) for each in jobs)

    def _most_at_once(self, job: Job) -> int:
        return self._team.most_at_once(self._results.schedule, job)

    def _start(self, process: _Waiting) -> None:
        job = replace(process.job, phases=self._results.open_phases(process.job))
        if not job.phases:
            return
        resources = self._resources.enter_context(ExitStack())
        membership = resources.enter_context(self._team.membership())
        worker = resources.enter_context(benches.opened(self._client, job, membership))
        running = _Running(
            process, worker, resources, job.phase_groups(), is_alone=self._most_at_once(job) == 1
        )
        self._running.append(running)
        self._begin_group(running)

    def _begin_group(self, running: _Running) -> None:
        process, phases = running.process, running.groups[0]
        stage = f"round {process.round + 1} of {process.job.settings.processes}"
        self._advance(stage, process.job.case_id(phases[0]), process.share_done)
        running.has_sampled = running.is_alone
        if running.is_alone:
            steady = self._team.steady_errors(self._results, process.job)
            running.reply = benches.measure(running.worker, phases, process.round, steady)
        else:
            running.reply = benches.verify(running.worker, phases, process.round)

    def _go_on(self, running: _Running) -> None:
        """Take the process's next step, if it has finished the last."""
        job = running.process.job
        try:
            if len(self._running) > 1 and not running.reply.is_ready(0):
                return
            if not running.has_sampled:
                self._sample(running)
                return
            self._results.add(job, self._team.collect(running.worker, running.reply, job))
        except benches.CASE_FAILURES as error:
            self._results.fail(job, running.groups[0], error)
            if isinstance(error, JobEndedError):
                raise
            self._end(running)
            # A failure ends its worker, so a fresh one takes the phases that are still open.
            left = tuple(phase for group in running.groups for phase in group)
            self._waiting.appendleft(replace(running.process, job=replace(job, phases=left)))
            return
        running.groups.pop(0)
        if running.groups:
            self._begin_group(running)
        else:
            self._end(running)

    def _sample(self, running: _Running) -> None:
        running.reply.result()
        steady = self._team.steady_errors(self._results, running.process.job)
        with ExitStack() as pauses:
            for other in self._running:
                if other is not running:
                    pauses.enter_context(other.worker.paused())
            running.worker.restart_timeout()
            running.worker.call(Service.sample, steady)
        running.has_sampled = True
        running.reply = running.worker.send(Service.finish)

    def _end(self, running: _Running) -> None:
        self._running.remove(running)
        running.resources.close()
