"""`doctor`: loads every backend, and diagnoses what is wrong with the installation."""

from dataclasses import dataclass

from embbench.backends.registry import known_backends
from embbench.launch import fork_server
from embbench.launch.client import WorkerError
from embbench.runner.readiness import SURVEY_TIMEOUT_S, installation, look_for_device
from embbench.system.installation import Diagnosis, diagnose
from embbench.system.toolchain import diagnose_toolchain
from embbench.worker.messages import Service


@dataclass(frozen=True)
class Checkup:
    device: str
    versions: dict[str, str]
    backends: dict[str, str | None]  # why each does not load, or None
    problems: list[Diagnosis]


def examine() -> Checkup:
    errors: dict[str, str | None] = {}
    with fork_server.start_client(threads=1) as client:
        device = look_for_device(client, "auto")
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
    found = installation(device, errors["fbgemm"])
    runs_triton = device.gpu is not None and errors["triton"] is None
    diagnoses = [diagnose(found), diagnose_toolchain() if runs_triton else None]
    problems = [diagnosis for diagnosis in diagnoses if diagnosis]
    return Checkup(f"{device.device} ({device.why})", versions | found.wheels, errors, problems)


def _reworded(error: str) -> str:
    if "No module named 'triton'" in error:
        return "Triton is not installed; only this backend needs it"
    return error
