"""Chooses the device, and the clock that goes with it."""

import platform
import sys

import torch

from embbench.errors import UserError
from embbench.report.records import Settings
from embbench.worker.clocks import cuda
from embbench.worker.clocks.clock import Clock
from embbench.worker.clocks.cpu import CpuClock
from embbench.worker.messages import DeviceFacts


def find_device(wanted: str) -> DeviceFacts:
    obstacle = "asked for" if wanted == "cpu" else cuda.why_no_gpu()
    if obstacle and wanted.startswith("cuda"):
        raise UserError(
            f"--device {wanted}: {obstacle}. Use --device cpu, or see `embbench doctor`"
        )
    if obstacle:
        return DeviceFacts("cpu", obstacle, loaded_versions())
    device = cuda.select(int(wanted.partition(":")[2] or 0))
    gpu = cuda.describe(device)
    return DeviceFacts(str(device), gpu.name, loaded_versions(), gpu, cuda.free_bytes(device))


def enter(settings: Settings) -> torch.device:
    torch.set_num_threads(settings.threads)
    device = torch.device(settings.device)
    return cuda.select(device.index) if device.type == "cuda" else device


def clock_for(device: torch.device, cache: str, *, watched: bool = True) -> Clock:
    cold = cache == "cold"
    return (
        cuda.CudaClock(device, cold, watched=watched) if device.type == "cuda" else CpuClock(cold)
    )


def loaded_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("torch", "numpy", "fbgemm_gpu", "triton"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
