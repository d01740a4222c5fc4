"""Backends by name. Nothing here imports a kernel."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from embbench.errors import UserError, suggestion
from embbench.system import privacy
from embbench.system.git import git

_ENTRY_POINTS = "embbench.backends"
_ELSEWHERE = "..."  # stands for the folder of a file outside the project


@dataclass(frozen=True)
class Library:
    """An optional package that a backend imports. These facts are needed before it is loaded."""

    name: str
    module: str
    preload: str | None = None  # a slow import, which a CPU run does once for all its workers

    def is_missing(self, import_error: str) -> bool:
        return f"No module named '{self.module}'" in import_error


@dataclass(frozen=True)
class BackendEntry:
    target: str  # module:name
    description: str
    library: Library | None = None


FBGEMM = Library("FBGEMM", "fbgemm_gpu", "fbgemm_gpu.split_table_batched_embeddings_ops_training")
TRITON = Library("Triton", "triton")

BUILT_IN = {
    "fbgemm": BackendEntry(
        "embbench.backends.fbgemm.training:FbgemmTraining",
        "FBGEMM's stock training module, with its fused optimizer.",
        FBGEMM,
    ),
    "fbgemm-nbit": BackendEntry(
        "embbench.backends.fbgemm.nbit:FbgemmNbit",
        "FBGEMM's inference module, with fp32 to int2 rows. Forward only, "
        "and needs --layout padded.",
        FBGEMM,
    ),
    "triton": BackendEntry(
        "embbench.backends.triton.vbe:TritonVbe",
        "embbench's own fused VBE kernels, for a GPU.",
        TRITON,
    ),
    "torch": BackendEntry(
        "embbench.backends.torch.bag:TorchBag",
        "One embedding_bag call per dim, and an exact sparse optimizer step.",
    ),
}
DEFAULT_BACKENDS = ("fbgemm", "torch")
INFERENCE_BACKEND = "fbgemm-nbit"  # the one that takes quantised rows


def known_backends() -> dict[str, BackendEntry]:
    """A plug-in is listed as it is declared. Only the worker that loads it finds it broken."""
    from importlib.metadata import distributions  # slow to import, and --help does not need it

    known = dict(BUILT_IN)
    for package in distributions():
        try:
            plugins = package.entry_points.select(group=_ENTRY_POINTS)
        except (TypeError, ValueError):  # its entry_points.txt is malformed
            if _ENTRY_POINTS in (package.read_text("entry_points.txt") or ""):
                broken = BackendEntry("", "Installed, but its entry_points.txt is malformed.")
                known.setdefault(package.name, broken)
            continue
        for plugin in plugins:
            target = plugin.value.partition("[")[0].replace(" ", "")  # without any extras
            known.setdefault(plugin.name, BackendEntry(target, f"Installed: {plugin.value}."))
    return known


def library_of(name: str) -> Library | None:
    return BUILT_IN[name].library if name in BUILT_IN else None


def modules_to_preload(names: Iterable[str]) -> set[str]:
    # Many plug-ins wrap FBGEMM, and a plug-in cannot be asked before it is imported.
    libraries = [BUILT_IN[name].library if name in BUILT_IN else FBGEMM for name in names]
    return {library.preload for library in libraries if library and library.preload}


def file_of(name: str) -> Path | None:
    """The file in a name or a target of the form file.py:name."""
    place = name.rpartition(":")[0]
    return Path(os.path.expanduser(place)) if place.endswith(".py") else None


def _in_file(file: Path | str, name: str) -> str:
    return f"{file}:{name.rpartition(':')[2]}"


def relative_to(folder: Path, name: str) -> str:
    file = file_of(name)
    return _in_file(folder / file, name) if file else name


def shown_name(name: str) -> str:
    """The name in case ids and reports, which hold no absolute path."""
    if not (file := file_of(name)):
        return name
    if not file.is_absolute():
        return _in_file(file, name)
    file = file.parent.resolve() / file.name
    project = git(Path.cwd(), "rev-parse", "--show-toplevel") or Path.cwd()
    if file.is_relative_to(project):
        return _in_file(os.path.relpath(file), name)
    return _in_file(f"{_ELSEWHERE}/{file.name}", name)


def targets_by_name(backends: Iterable[str]) -> dict[str, str]:
    targets: dict[str, str] = {}
    for backend in backends:
        name, target = shown_name(backend), target_of(backend)
        if targets.setdefault(name, target) != target:
            raise UserError(f"--backend: two files would both be {name}; give relative paths")
        if name.startswith(f"{_ELSEWHERE}/"):
            privacy.withheld_paths[name] = target
    return targets


def target_of(name: str) -> str:
    if file := file_of(name):
        if file.parts[0] == _ELSEWHERE:
            raise UserError(
                f"{name} was a file outside the project, and a report does not keep its path; "
                "name the file with --backend"
            )
        return _in_file(file.parent.resolve() / file.name, name)
    known = BUILT_IN if name in BUILT_IN else known_backends()
    if name in known:
        return known[name].target
    if not re.fullmatch(r"\w[\w.]*:\w[\w.]*", name):
        raise UserError(
            f"--backend: {name!r} is neither a backend, module:name nor file.py:name. "
            f"{suggestion(name, known)}"
        )
    return name
