"""`doctor`: loads every backend, and diagnoses what is wrong with the installation."""

from dataclasses import dataclass

from embbench.backends.registry import known_backends
from embbench.launch import fork_server
from embbench.launch.client import WorkerError
from embbench.runner.planning import SURVEY_TIMEOUT_S, find_device
from embbench.system.installation import Diagnosis, Installation, diagnose, installed_wheels
from embbench.worker.messages import Service


@dataclass(frozen=True)
class Checkup:
    device: str
    versions: dict[str, str]
    backends: dict[str, str | None]  # why each does not load, or None
    problem: Diagnosis | None


def examine() -> Checkup:
    errors: dict[str, str | None] = {}
    with fork_server.start_client(threads=1) as client:
        device = find_device(client, "auto")
        versions = dict(device.versions)
        for name, entry in known_backends().items():
            try:
                survey = client.call(
                    SURVEY_TIMEOUT_S, Service.survey_backend, entry.target, [], device.device
                )
            except WorkerError as error:
                errors[name] = _reworded(str(error))
            else:
                errors[name] = None
                versions |= survey.versions
    wheels = installed_wheels()
    found = Installation(versions["torch"], wheels, device.gpu is not None, errors["fbgemm"])
    return Checkup(f"{device.device} ({device.why})", versions | wheels, errors, diagnose(found))


def _reworded(error: str) -> str:
    if "No module named 'triton'" in error:
        return "Triton is not installed; only this backend needs it"
    return error
