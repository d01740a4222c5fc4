"""Backends by name. Nothing here imports a kernel."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path

from embbench import backends
from embbench.errors import UserError, suggestion


@dataclass(frozen=True)
class Entry:
    target: str  # module:Class
    description: str


BUILT_IN = {
    "fbgemm": Entry(
        "embbench.backends.fbgemm.training:FbgemmTraining",
        "FBGEMM's stock training module, with its fused optimizer.",
    ),
    "fbgemm-nbit": Entry(
        "embbench.backends.fbgemm.nbit:FbgemmNbit",
        "FBGEMM's inference module, with fp32 to int2 rows. Forward only, "
        "and needs --layout padded.",
    ),
    "triton": Entry(
        "embbench.backends.triton.vbe:TritonVbe", "embbench's own fused VBE kernels, for a GPU."
    ),
    "torch": Entry(
        "embbench.backends.torch.bag:TorchBag",
        "One embedding_bag call per dim, and an exact sparse optimizer step.",
    ),
}
DEFAULT_BACKENDS = ("fbgemm", "torch")


def known_backends() -> dict[str, Entry]:
    from importlib.metadata import entry_points  # slow to import, and --help does not need it

    plugins = entry_points(group="embbench.backends")
    found = {
        one.name: Entry(f"{one.module}:{one.attr}", f"Installed: {one.value}.") for one in plugins
    }
    return BUILT_IN | {name: entry for name, entry in found.items() if name not in BUILT_IN}


def target_in_commit(target: str) -> str:
    """A git: side of embbench's own repository may keep a built-in backend in another module."""
    registry = Path(backends.__path__[0], "registry.py")
    name = next((name for name, entry in BUILT_IN.items() if entry.target == target), None)
    if name is None or registry == Path(__file__) or not registry.exists():
        return target
    built_in = runpy.run_path(str(registry))["BUILT_IN"]
    if name not in built_in:
        raise LookupError(f"this commit has no {name} backend")
    return str(built_in[name].target)


def target_of(name: str) -> str:
    known = BUILT_IN if name in BUILT_IN else known_backends()
    if name in known:
        return known[name].target
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        raise UserError(
            f"--backend: {name!r} is neither a backend nor module:Class. {suggestion(name, known)}"
        )
    return name
