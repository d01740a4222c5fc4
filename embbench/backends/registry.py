"""Backends by name. Nothing here imports a kernel."""

from dataclasses import dataclass

from embbench.errors import UserError, suggestion


@dataclass(frozen=True)
class Entry:
    target: str  # module:Class
    description: str


BUILT_IN = {
    "fbgemm": Entry(
        "embbench.backends.fbgemm_training:FbgemmTraining", "FBGEMM's stock training module, with its fused optimizer."
    ),
    "torch": Entry(
        "embbench.backends.torch_bag:TorchBag", "One embedding_bag call per dim, and an exact sparse optimizer step."
    ),
}
DEFAULT_BACKENDS = ("fbgemm", "torch")


def known_backends() -> dict[str, Entry]:
    return BUILT_IN


def target_of(name: str) -> str:
    known = known_backends()
    if name in known:
        return known[name].target
    if ":" not in name:
        raise UserError(f"--backend: {name!r} is not a backend. {suggestion(name, known)}")
    return name
