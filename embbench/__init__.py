"""Verified benchmarks of table-batched embedding kernels under variable batch sizes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embbench.errors import UserError

if TYPE_CHECKING:
    from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE, Backend, Batch
    from embbench.params.stats import batch_size_stats
    from embbench.sources.capture import capture
    from embbench.sources.unpack import unpack_batches

__version__ = "0.1.0"
__all__ = [
    "ADAM_BETAS",
    "EPSILON",
    "LEARNING_RATE",
    "Backend",
    "Batch",
    "UserError",
    "__version__",
    "batch_size_stats",
    "capture",
    "unpack_batches",
]

# Loaded on first use, so that importing embbench does not import torch.
_HOMES = {
    **dict.fromkeys(
        ["ADAM_BETAS", "EPSILON", "LEARNING_RATE", "Backend", "Batch"], "embbench.backends.protocol"
    ),
    "batch_size_stats": "embbench.params.stats",
    "capture": "embbench.sources.capture",
    "unpack_batches": "embbench.sources.unpack",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'embbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
