"""Measures in rounds of one fresh process a job, so that a slow minute is spread over all cases."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from embbench.launch.client import Client, Reply, Worker, WorkerError
from embbench.runner import benches
from embbench.runner.results import Results
from embbench.worker.messages import Job, Measurements, Membership

Advance = Callable[
    [str, str, float], None
]  # takes the stage, the detail and the share that is done


class JobEndedError(WorkerError):
    """A failure after which no other case can run."""


class Team:
    """The workers that measure a case together. This one is a single worker."""

    def membership(self) -> AbstractContextManager[Membership | None]:
        return nullcontext()

    def collect(self, worker: Worker, reply: Reply[Measurements], job: Job) -> Measurements:
        return reply.result()


def run_rounds(client: Client, results: Results, team: Team, advance: Advance) -> None:
    jobs = results.schedule.jobs
    rounds = results.schedule.blank.settings.processes

    def run_process(job: Job, process: int, share_done: float) -> tuple[str, ...]:
        """Returns the phases that are left for another process, because an earlier one failed."""
        groups = job.phase_groups()
        with team.membership() as member, benches.opened(client, job, member) as worker:
            while groups:
                phases = groups.pop(0)
                advance(f"round {process + 1} of {rounds}", job.case_id(phases[0]), share_done)
                try:
                    reply = benches.measure(worker, phases, process)
                    results.add(job, team.collect(worker, reply, job))
                except benches.CASE_FAILURES as error:
                    results.fail(job, phases, str(error))
                    if isinstance(error, JobEndedError):
                        raise
                    break
        return tuple(phase for group in groups for phase in group)

    try:
        for process in range(rounds):
            for number, job in enumerate(jobs):
                share_done = (process + number / len(jobs)) / rounds
                phases = results.open_phases(job)
                while phases:
                    phases = run_process(replace(job, phases=phases), process, share_done)
    except JobEndedError:
        return
    results.complete = True
