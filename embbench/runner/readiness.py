"""Refuses a machine on which a run would time something other than what was asked for."""

import math
import platform
import sys
from collections.abc import Iterable

from embbench.backends.registry import FBGEMM, Library, modules_to_preload
from embbench.errors import UserError
from embbench.launch.workers import Client, WorkerError, remote
from embbench.report.settings import Settings
from embbench.system import host
from embbench.system.cards import Card, find_card
from embbench.system.installation import Installation, diagnose, installed_wheels
from embbench.system.variants import variant_of
from embbench.worker.messages import DeviceFacts

SURVEY_TIMEOUT_S = 600.0  # a short --timeout is for cases, not for imports


def look_for_device(client: Client, wanted: str) -> DeviceFacts:
    try:
        return client.call(SURVEY_TIMEOUT_S, remote.devices.find_device, wanted)
    except WorkerError as error:
        raise UserError(f"--device {wanted}: {error}") from None


def prepare_device(client: Client, settings: Settings, backends: Iterable[str]) -> DeviceFacts:
    """On a machine with a GPU, --device auto means that GPU, whether or not torch can use it.
    On a CPU, the server imports once what each worker of these backends would.
    """
    # A container may be allowed part of a core, which still runs one thread.
    if settings.threads > (cores := math.ceil(host.cores())):
        raise UserError(
            f"--threads {settings.threads} is more than the cores allowed here, so the threads "
            f"would wait for each other. Use --threads {cores} or fewer"
        )
    device = look_for_device(client, settings.device)
    if device.unusable_gpu and device.gpu is None:
        raise UserError(
            f"{device.unusable_gpu}. Pass --device cpu to measure the CPU instead. "
            f"{_remedy(client, device, None)}"
        )
    if device.gpu is None:
        for module in modules_to_preload(backends):
            client.server.preload(module)
    return device


def fbgemm_error(client: Client, device: DeviceFacts, backend: str, error: str) -> UserError:
    return UserError(
        f"the {backend} backend cannot run: {error}. Leave it out with --backend, as in "
        f"--backend torch. {_remedy(client, device, error)}"
    )


def is_absent(library: Library, import_error: str, client: Client) -> bool:
    """Whether a library is not installed, as opposed to broken."""
    # Removing one of FBGEMM's two wheels deletes the module, and leaves the other wheel broken.
    if library is FBGEMM and client.interpreter.python == sys.executable and installed_wheels():
        return False
    return library.is_missing(import_error)


def installation(device: DeviceFacts, import_error: str | None) -> Installation:
    return Installation(
        device.versions["torch"],
        installed_wheels(),
        has_gpu=device.gpu is not None,
        import_error=import_error,
        variant=variant_of(device.versions),
        card=_card(device),
        unusable_gpu=device.unusable_gpu,
        processor=platform.machine(),
    )


def _remedy(client: Client, device: DeviceFacts, import_error: str | None) -> str:
    # The installed wheels are known only for this environment.
    is_ours = client.interpreter.python == sys.executable
    if is_ours and (diagnosis := diagnose(installation(device, import_error))):
        return f"To fix it ({diagnosis.kind}): {diagnosis.remedy}"
    return "`embbench doctor` in that environment says how to fix it."


def _card(device: DeviceFacts) -> Card | None:
    if device.gpu is None:
        return find_card() if device.unusable_gpu else None
    if "hip" in device.versions:
        return Card("AMD", device.gpu.name)
    return Card("NVIDIA", device.gpu.name, device.gpu.driver, device.gpu.compute_capability)
