"""Backends by name. Nothing here imports a kernel."""

import re
from dataclasses import dataclass

from embbench.errors import UserError, suggestion


@dataclass(frozen=True)
class Entry:
    target: str  # module:Class
    description: str


BUILT_IN = {
    "fbgemm": Entry(
        "embbench.backends.fbgemm_training:FbgemmTraining",
        "FBGEMM's stock training module, with its fused optimizer.",
    ),
    "fbgemm-nbit": Entry(
        "embbench.backends.fbgemm_nbit:FbgemmNbit",
        "FBGEMM's inference module, with fp32 to int2 rows. Forward only, "
        "and needs --layout padded.",
    ),
    "triton": Entry(
        "embbench.backends.triton_vbe:TritonVbe", "embbench's own fused VBE kernels, for a GPU."
    ),
    "torch": Entry(
        "embbench.backends.torch_bag:TorchBag",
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


def target_of(name: str) -> str:
    known = BUILT_IN if name in BUILT_IN else known_backends()
    if name in known:
        return known[name].target
    if not re.fullmatch(r"\w[\w.]*:\w+", name):
        raise UserError(
            f"--backend: {name!r} is neither a backend nor module:Class. {suggestion(name, known)}"
        )
    return name
