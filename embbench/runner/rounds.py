"""Measures in rounds, one fresh process for each job in each, so that a slow minute is spread over all cases."""

from collections.abc import Callable
from dataclasses import replace

from embbench.errors import UserError
from embbench.report.messages import Job
from embbench.runner.processes import Server, WorkerError
from embbench.runner.results import Results

Progress = Callable[[str, float], None]  # what starts now, and the share of the work that is done


def run_rounds(server: Server, results: Results, progress: Progress) -> None:
    jobs, rounds = results.plan.jobs, results.plan.blank.settings.processes
    for process in range(rounds):
        for number, job in enumerate(jobs):
            done = (process * len(jobs) + number) / (rounds * len(jobs))

            def announce(case_id: str, process: int = process, done: float = done) -> None:
                progress(f"round {process + 1} of {rounds}: {case_id}", done)

            phases = results.open_phases(job)
            while phases:
                phases = _run_process(server, replace(job, phases=phases), process, results, announce)
    results.complete = True


def _run_process(
    server: Server, job: Job, process: int, results: Results, announce: Callable[[str], None]
) -> tuple[str, ...]:
    """Returns the phases that are left for another process, because one before them failed."""
    with server.worker(job.settings.timeout_s) as worker:
        for position, phase in enumerate(job.phases):
            announce(job.case_id(phase))
            worker.restart_timeout()
            try:
                if position == 0:
                    worker.call("open", job)
                worker.call("verify", phase, process)
                results.add(job.case_id(phase), worker.call("measure"))
            except (WorkerError, UserError) as error:
                results.fail(job.case_id(phase), str(error))
                return job.phases[position + 1 :]
    return ()
