"""Measures in rounds of one fresh process a job, so that a slow minute is spread over all cases.

Most of a process's life is set-up and checks, which are not timed. So a few processes may form a
wave: they are set up and checked side by side, and sample one at a time while the others sleep.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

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

    def wave_size(self, schedule: Schedule, job: Job) -> int:
        return schedule.wave_sizes[job.workload.name, job.backend]

    def membership(self) -> AbstractContextManager[Membership | None]:
        return nullcontext()

    def collect(self, worker: Worker, reply: Reply[Measurements], job: Job) -> Measurements:
        return reply.result()


@dataclass
class _Process:
    job: Job
    round: int
    share_done: float  # of the run, when this process starts
    groups: list[PhaseGroup]  # still to measure


def run_rounds(client: Client, results: Results, team: Team, advance: Advance) -> None:
    jobs, rounds = results.schedule.jobs, results.schedule.blank.settings.processes
    waiting = deque(
        _Process(job, round_number, (round_number + place / len(jobs)) / rounds, job.phase_groups())
        for round_number in range(rounds)
        for place, job in enumerate(jobs)
    )
    try:
        while processes := _next_wave(waiting, results, team):
            _Wave(results, team, advance).run(client, processes)
            # A failure ends its worker, so a fresh one takes the phases that are left.
            waiting.extendleft(reversed(processes))
    except JobEndedError:
        return
    results.complete = True


def _next_wave(waiting: deque[_Process], results: Results, team: Team) -> list[_Process]:
    wave: list[_Process] = []
    while waiting:
        process = waiting[0]
        left = [phase for group in process.groups for phase in group]
        phases = tuple(phase for phase in results.open_phases(process.job) if phase in left)
        process.job = replace(process.job, phases=phases)
        process.groups = process.job.phase_groups()
        if not process.groups:
            waiting.popleft()
        elif all(team.wave_size(results.schedule, p.job) > len(wave) for p in (*wave, process)):
            wave.append(waiting.popleft())
        else:
            break
    return wave


@dataclass
class _Member:
    process: _Process
    worker: Worker
    phases: PhaseGroup = ()  # that it is measuring
    has_failed: bool = False


class _Wave:
    def __init__(self, results: Results, team: Team, advance: Advance) -> None:
        self._results = results
        self._team = team
        self._advance = advance

    def run(self, client: Client, processes: list[_Process]) -> None:
        with ExitStack() as stack:
            members = []
            for process in processes:
                membership = stack.enter_context(self._team.membership())
                worker = stack.enter_context(benches.opened(client, process.job, membership))
                members.append(_Member(process, worker))
            for member in members:
                stack.callback(member.worker.kill)
            while members:
                for member in members:
                    member.phases = member.process.groups.pop(0)
                self._announce(members[0])
                self._measure(members)
                members = [m for m in members if m.process.groups and not m.has_failed]

    def _announce(self, member: _Member) -> None:
        process = member.process
        stage = f"round {process.round + 1} of {process.job.settings.processes}"
        self._advance(stage, process.job.case_id(member.phases[0]), process.share_done)

    def _measure(self, members: list[_Member]) -> None:
        if len(members) == 1:
            (alone,) = members
            self._collect(alone, benches.measure(alone.worker, alone.phases, alone.process.round))
            return
        verified = [benches.verify(m.worker, m.phases, m.process.round) for m in members]
        for member, reply in zip(members, verified, strict=True):
            with self._failing(member):
                reply.result()
        for member in [member for member in members if not member.has_failed]:
            member.worker.restart_timeout()  # waiting for the others is not its own time
            with self._failing(member):
                member.worker.call(Service.sample)
        sampled = [member for member in members if not member.has_failed]
        for member in sampled:
            member.worker.restart_timeout()
        finished = [member.worker.send(Service.finish) for member in sampled]
        for member, measured in zip(sampled, finished, strict=True):
            self._collect(member, measured)

    def _collect(self, member: _Member, reply: Reply[Measurements]) -> None:
        job = member.process.job
        with self._failing(member):
            self._results.add(job, self._team.collect(member.worker, reply, job))

    @contextmanager
    def _failing(self, member: _Member) -> Iterator[None]:
        try:
            yield
        except benches.CASE_FAILURES as error:
            self._results.fail(member.process.job, member.phases, str(error))
            member.has_failed = True
            member.worker.end()  # one that hangs would disturb the others' samples
            if isinstance(error, JobEndedError):
                raise
