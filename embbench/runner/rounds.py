"""Measures in rounds, one fresh process for each job in each, so that a slow minute is spread over all cases."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from embbench.errors import UserError
from embbench.launch.fork_server import Server
from embbench.launch.workers import WorkerError
from embbench.runner.results import Results
from embbench.worker.messages import Job

Progress = Callable[[str, float], None]  # what starts now, and the share of the work that is done
Announce = Callable[[str], None]  # the case that starts now
# Runs a job's phases in a fresh process, and returns those that are left because one before them failed.
RunProcess = Callable[[Job, int, Announce], tuple[str, ...]]


def run_rounds(server: Server, results: Results, progress: Progress) -> None:
    in_rounds(results, progress, partial(_run_process, server, results))


def in_rounds(results: Results, progress: Progress, run_process: RunProcess) -> None:
    jobs, rounds = results.plan.jobs, results.plan.blank.settings.processes

    def announce(process: int, number: int, case_id: str) -> None:
        progress(
            f"round {process + 1} of {rounds}: {case_id}", (process + number / len(jobs)) / rounds
        )

    for process in range(rounds):
        for number, job in enumerate(jobs):
            phases = results.open_phases(job)
            while phases:
                phases = run_process(
                    replace(job, phases=phases), process, partial(announce, process, number)
                )
    results.complete = True


def _run_process(
    server: Server, results: Results, job: Job, process: int, announce: Announce
) -> tuple[str, ...]:
    with server.worker(job.settings.timeout_s) as worker:
        worker.send("open", job)
        for position, phase in enumerate(job.phases):
            announce(job.case_id(phase))
            worker.restart_timeout()
            try:
                worker.call("verify", phase, process)
                results.add(job.case_id(phase), worker.call("measure"))
            except (WorkerError, UserError) as error:
                results.fail(job.case_id(phase), str(error))
                return job.phases[position + 1 :]
    return ()
