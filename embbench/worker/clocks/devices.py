"""Chooses the device, and the clock that goes with it."""

import platform
import sys

import torch

from embbench.backends.registry import FBGEMM, TRITON
from embbench.errors import UserError
from embbench.report.settings import Settings
from embbench.system import variants
from embbench.system.cards import Card, find_card
from embbench.system.gpu_code import why_fbgemm_has_no_code
from embbench.worker.clocks import cuda
from embbench.worker.clocks.clock import Clock
from embbench.worker.clocks.cpu import CpuClock
from embbench.worker.messages import DeviceFacts


def find_device(wanted: str) -> DeviceFacts:
    versions = loaded_versions()
    if wanted == "cpu":
        return DeviceFacts("cpu", "asked for", versions)
    index = int(wanted.partition(":")[2] or 0)
    if obstacle := cuda.why_no_gpu(index):
        card = find_card()
        unusable = _why_unusable(card, obstacle, versions) if card else None
        if wanted.startswith("cuda"):
            reason = unusable or obstacle
            raise UserError(
                f"--device {wanted}: {reason}. Use --device cpu, or see `embbench doctor`"
            )
        return DeviceFacts("cpu", obstacle, versions, unusable_gpu=unusable)
    device = cuda.select(index)
    gpu = cuda.describe(device)
    # The card still serves the backends that do not use FBGEMM.
    unusable = why_fbgemm_has_no_code(cuda.architecture(index))
    return DeviceFacts(str(device), gpu.name, versions, gpu, cuda.free_bytes(device), unusable)


def why_no_gpu(index: int) -> str | None:
    """Answered without opening a device."""
    return cuda.why_no_gpu(index) or cuda.why_absent(index)


def _why_unusable(card: Card, obstacle: str, versions: dict[str, str]) -> str:
    variant = variants.variant_of(versions)
    build = f"torch {versions['torch']} is the {variant} build"
    if least := variants.missing_driver(card, variant):
        obstacle = f"{build}, which needs driver {least} or newer, not {card.driver}"
    elif variant.startswith(variants.ROCM) != (card.vendor == "AMD"):
        obstacle = build
    return f"the {card.name} cannot be used, since {obstacle}"


def enter(settings: Settings) -> torch.device:
    torch.set_num_threads(settings.threads)
    device = torch.device(settings.device)
    return cuda.select(device.index) if device.type == "cuda" else device


def clock_for(
    device: torch.device, cache: str, *, watched: bool = True, cores: int | None = None
) -> Clock:
    cold = cache == "cold"
    if device.type == "cuda":
        return cuda.CudaClock(device, cold, watched=watched)
    return CpuClock(cold, cores)


def loaded_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("torch", "numpy", FBGEMM.module, TRITON.module):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    return versions | {name: version for name, version in toolkits.items() if version}
