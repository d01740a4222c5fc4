"""`selftest`'s check of one backend: it loads, runs kernels, and gets the edge cases right."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace

from embbench.backends.registry import library_of
from embbench.commands.selftest.workloads import edge_cases
from embbench.launch.client import Client
from embbench.report.selftest import Check
from embbench.report.settings import Settings
from embbench.runner import benches
from embbench.runner.readiness import SURVEY_TIMEOUT_S, is_absent
from embbench.units import counted
from embbench.worker.messages import BackendSurvey, Job, Service
from embbench.worker.phases import PHASES

_MOST_FAILURES = 3  # each costs a new worker, and perhaps a whole timeout


@dataclass(frozen=True)
class CheckedBackend:
    check: Check
    versions: dict[str, str] = field(default_factory=dict)
    can_run: bool = False


def check_backend(client: Client, name: str, target: str, settings: Settings) -> CheckedBackend:
    cases = edge_cases()
    workloads = [workload for case in cases for workload in case]
    try:
        survey = client.call(
            SURVEY_TIMEOUT_S, Service.survey_backend, target, workloads, settings.device
        )
    except benches.CASE_FAILURES as error:
        return CheckedBackend(_not_loaded(client, name, str(error)))
    jobs = []
    for case in cases:
        for workload in case:
            phases = tuple(phase for phase in PHASES if not survey.declined[workload.name, phase])
            if phases:
                jobs.append(Job(workload, name, target, phases, replace(settings, time_s=0)))
                break
    if obstacle := _obstacle(name, survey, jobs, settings.device):
        return CheckedBackend(obstacle, survey.versions)
    if failures := _failures(client, jobs):
        first, *others = failures
        also = f" (also {', '.join(others)})" if others else ""
        check = Check(name, "failed", f"{first}{also}: {failures[first]}")
    else:
        declined = len(cases) - len(jobs)
        check = Check(name, "ok", f"{counted(len(jobs), 'case')} verified, {declined} declined")
    return CheckedBackend(check, survey.versions, can_run=True)


def _not_loaded(client: Client, name: str, error: str) -> Check:
    if (library := library_of(name)) and is_absent(library, error, client):
        return Check(name, "skipped", f"{library.name} is not installed")
    return Check(name, "failed", f"it does not load (see `embbench doctor`): {error}")


def _obstacle(name: str, survey: BackendSurvey, jobs: list[Job], device: str) -> Check | None:
    if survey.needs_gpu and device == "cpu":
        library = library_of(name)
        return Check(name, "skipped", f"{library.name if library else name} needs a GPU")
    if survey.simulated:
        return Check(name, "failed", "it ran no kernel: unset TRITON_INTERPRET")
    if not jobs:
        ((reason, _),) = Counter(survey.declined.values()).most_common(1)
        return Check(name, "failed", f"it ran no kernel, and declined every case: {reason}")
    return None


def _failures(client: Client, jobs: list[Job]) -> dict[str, str]:
    """Reasons, by workload. One worker serves until it fails."""
    failures: dict[str, str] = {}
    waiting = deque(jobs)
    while waiting and len(failures) < _MOST_FAILURES:
        with client.worker(waiting[0].settings.timeout_s) as worker:
            while waiting:
                job = waiting.popleft()
                try:
                    benches.open_and_measure(worker, job, process=0)
                except benches.CASE_FAILURES as error:
                    failures[job.workload.name] = str(error)
                    break
    return failures
