"""Tells apart the ways in which an FBGEMM installation fails, each with its fix."""

import re
import shlex
import sys
from dataclasses import dataclass
from importlib import metadata

CPU_WHEEL, CUDA_WHEEL = "fbgemm-gpu-cpu", "fbgemm-gpu"
_WHEELS = (CPU_WHEEL, CUDA_WHEEL, "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu")
TORCH_FOR_FBGEMM = {"1.6": "2.11", "1.7": "2.12", "1.8": "2.13", "1.9": "2.14"}
_SYSTEM_PACKAGES = {
    "libtbb": "libtbb12",
    "libgomp": "libgomp1",
    "libstdc++": "libstdc++6",
    "libnuma": "libnuma1",
}


@dataclass(frozen=True)
class Installation:
    torch: str
    wheels: dict[str, str]  # FBGEMM's distributions and their versions
    has_gpu: bool
    import_error: str | None


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    problem: str
    remedy: str


def installed_wheels() -> dict[str, str]:
    found = {name: list(metadata.distributions(name=name)) for name in _WHEELS}
    return {name: wheels[0].version for name, wheels in found.items() if wheels}


def diagnose(found: Installation) -> Diagnosis | None:
    if len(found.wheels) > 1:
        problem = (
            f"{' and '.join(found.wheels)} are both installed, and overwrite each other's files"
        )
        return Diagnosis("both wheels at once", problem, _reinstall(found))
    if found.import_error is None:
        if found.has_gpu and any(_is_cpu_build(*wheel) for wheel in found.wheels.items()):
            return Diagnosis(
                "CPU wheel on a GPU machine", "this FBGEMM has no CUDA kernels", _reinstall(found)
            )
        return None
    if not found.wheels and "No module named 'fbgemm_gpu'" in found.import_error:
        return Diagnosis("not installed", "FBGEMM is not installed", _reinstall(found))
    return _why_import_fails(found, found.import_error)


def _why_import_fails(found: Installation, error: str) -> Diagnosis:
    name, version = next(iter(found.wheels.items()), ("fbgemm_gpu", ""))
    missing = re.search(r"([\w+.-]+\.so[\d.]*): cannot open shared object", error)
    library = missing[1] if missing else ""
    is_driver_library = library.startswith(("libnvidia", "libcuda."))
    is_cuda_library = re.search("cuda|libcu|libnv|nccl", library)
    if is_driver_library or (is_cuda_library and not found.has_gpu):
        problem = (
            f"{name} {version} is the CUDA build, and cannot load {library} "
            "without NVIDIA's driver and CUDA torch"
        )
        return Diagnosis("CUDA wheel without a driver", problem, _reinstall(found))
    needed = TORCH_FOR_FBGEMM.get(_release(version))
    if needed and needed != _release(found.torch):
        problem = (
            f"{name} {version} loads only under torch {needed}, and this is torch {found.torch}"
        )
        return Diagnosis("wrong torch pairing", problem, _reinstall(found))
    if library:
        package = _SYSTEM_PACKAGES.get(library.partition(".so")[0])
        remedy = f"sudo apt-get install {package}" if package else _library_remedy(found, library)
        return Diagnosis(
            "missing shared library",
            f"FBGEMM needs {library}, which the loader cannot find",
            remedy,
        )
    return Diagnosis(
        "broken installation", f"importing FBGEMM fails with {error}", _reinstall(found)
    )


def _library_remedy(found: Installation, library: str) -> str:
    if library.startswith(("fbgemm", "asmjit")):  # the wheel's own
        return _reinstall(found)
    search = f"find / -name {library} -print -quit 2>/dev/null"
    return f'export LD_LIBRARY_PATH="$(dirname "$({search})"):$LD_LIBRARY_PATH"'


def _reinstall(found: Installation) -> str:
    """Install the release that goes with the user's torch, and change torch only if none does."""
    pip = f"{shlex.quote(sys.executable)} -m pip"
    wheel = CUDA_WHEEL if found.has_gpu else CPU_WHEEL
    fbgemm_for_torch = {torch: fbgemm for fbgemm, torch in TORCH_FOR_FBGEMM.items()}
    if release := fbgemm_for_torch.get(_release(found.torch)):
        wanted = f"'{wheel}=={release}.*'"
    else:
        newest = max(TORCH_FOR_FBGEMM)
        wanted = f"'{wheel}=={newest}.*' 'torch=={TORCH_FOR_FBGEMM[newest]}.*'"
    removal = f"{pip} uninstall -y {' '.join(found.wheels)} && " if found.wheels else ""
    return f"{removal}{pip} install {wanted}"


def _is_cpu_build(name: str, version: str) -> bool:
    return name.endswith("-cpu") or version.endswith("+cpu")


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])
