"""The one way to a kernel's time: a fresh worker opens a job, verifies phases, and measures."""

from collections.abc import Iterator
from contextlib import contextmanager

from embbench.errors import UserError
from embbench.launch.client import Client, Reply, Worker, WorkerError
from embbench.worker.messages import Job, Measurements, Membership, Service
from embbench.worker.phases import PhaseGroup

CASE_FAILURES = (WorkerError, UserError)  # these cost a case, and not the run


@contextmanager
def opened(client: Client, job: Job, member: Membership | None = None) -> Iterator[Worker]:
    with client.worker(job.settings.timeout_s) as worker:
        worker.send(Service.open, job, member)  # a failure shows in the next reply
        yield worker


def verify(worker: Worker, phases: PhaseGroup, process: int) -> Reply[None]:
    worker.restart_timeout()
    return worker.send(Service.verify, phases, process)


def measure(
    worker: Worker, phases: PhaseGroup, process: int, steady_errors: dict[str, float] | None = None
) -> Reply[Measurements]:
    verify(worker, phases, process)
    worker.send(Service.sample, steady_errors or {})
    return worker.send(Service.finish)


def open_and_measure(worker: Worker, job: Job, process: int) -> Measurements:
    """Measures a whole job in a worker that may be reused, since one is slow to start on a GPU."""
    worker.send(Service.open, job, None)
    measurements: Measurements = {}
    for phases in job.phase_groups():
        measurements |= measure(worker, phases, process).result()
    return measurements
