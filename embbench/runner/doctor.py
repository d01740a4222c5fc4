"""`doctor`: loads every backend, and diagnoses what is wrong with the installation."""

import platform
from dataclasses import dataclass

from embbench.backends.registry import known_backends
from embbench.launch import fork_server
from embbench.launch.client import WorkerError
from embbench.runner.planning import SURVEY_TIMEOUT_S, find_device
from embbench.system.cards import Card, find_card
from embbench.system.installation import Diagnosis, Installation, diagnose, installed_wheels
from embbench.system.toolchain import diagnose_toolchain
from embbench.system.variants import variant_of
from embbench.worker.messages import DeviceFacts, Service


@dataclass(frozen=True)
class Checkup:
    device: str
    versions: dict[str, str]
    backends: dict[str, str | None]  # why each does not load, or None
    problem: Diagnosis | None
    more_problems: list[Diagnosis]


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
    found = Installation(
        versions["torch"],
        wheels,
        has_gpu=device.gpu is not None,
        import_error=errors["fbgemm"],
        variant=variant_of(versions),
        card=_card(device),
        unusable_gpu=device.unusable_gpu,
        processor=platform.machine(),
    )
    runs_triton = device.gpu is not None and errors["triton"] is None
    diagnoses = [diagnose(found), diagnose_toolchain() if runs_triton else None]
    problems = [diagnosis for diagnosis in diagnoses if diagnosis]
    first, more = next(iter(problems), None), problems[1:]
    return Checkup(f"{device.device} ({device.why})", versions | wheels, errors, first, more)


def _card(device: DeviceFacts) -> Card | None:
    if device.gpu is None:
        return find_card() if device.unusable_gpu else None
    if "hip" in device.versions:
        return Card("AMD", device.gpu.name)
    return Card("NVIDIA", device.gpu.name, device.gpu.driver, device.gpu.compute_capability)


def _reworded(error: str) -> str:
    if "No module named 'triton'" in error:
        return "Triton is not installed; only this backend needs it"
    return error
