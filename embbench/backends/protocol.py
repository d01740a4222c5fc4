"""What a backend is given and what it must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.workload.batches import HostBatch
from embbench.workload.spec import FLOAT_DTYPES, Workload

# Large enough that one step shows in a 16-bit weight. None of these affects the time.
LEARNING_RATE = 0.5
EPSILON = 1e-8
ADAM_BETAS = (0.9, 0.999)

# An object, the name of its method, and the part: "metadata", "optimizer", ...
Region = tuple[object, str, str]


@dataclass(frozen=True)
class Batch:
    """One call's input, in the order feature, rank, sample.

    The tensors are on the device, and are read-only.
    """

    indices: torch.Tensor
    offsets: torch.Tensor  # one entry per bag, and the end
    per_sample_weights: torch.Tensor | None
    batch_size_per_feature_per_rank: list[list[int]]
    # Where each feature starts in `indices`, and the end, as a KeyedJaggedTensor has it.
    offset_per_feature: list[int]


def to_device(workload: Workload, batch: HostBatch, device: torch.device) -> Batch:
    index_dtype = TORCH_DTYPES[workload.index_dtype]
    return Batch(
        torch.from_numpy(batch.indices).to(device, index_dtype),
        torch.from_numpy(batch.offsets).to(device, index_dtype),
        None if batch.weights is None else torch.from_numpy(batch.weights).to(device),
        batch.matrix.tolist(),
        batch.index_starts.tolist(),
    )


class Backend(ABC):
    """One implementation of the lookup. `forward` is all that a subclass must have."""

    weights_dtypes: ClassVar[tuple[str, ...]] = FLOAT_DTYPES
    placements: ClassVar[tuple[str, ...]] = ("device",)
    simulated: ClassVar[bool] = False  # true under an interpreter, whose times mean nothing

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        """Why this case cannot run, or None. Asked before anything is allocated."""
        return None

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        """Allocate, and load the rows from `tables`. Not timed."""
        self.workload = workload
        self.device = device

    @abstractmethod
    def forward(self, batch: Batch) -> torch.Tensor:
        """The output, in the workload's layout and output dtype.

        Keep nothing about a batch for the next call.
        """

    def start_training(self) -> None:  # noqa: B027
        """Called once, before the first training step. Not timed."""

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        """Update the rows by one optimizer step, given `forward`'s output and its gradient."""
        raise NotImplementedError

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        """The present values of some rows, so that `backward` can be verified."""
        raise NotImplementedError

    def read_weight_gradients(self) -> torch.Tensor:
        """Under `weight_gradients`: what the last `backward` computed, one for each index."""
        raise NotImplementedError

    def regions(self) -> list[Region]:
        """For `explain`: methods whose time belongs to a part of the call that their operators'
        names do not show.
        """
        return []


def decline(
    backend: type[Backend], workload: Workload, device: torch.device, phase: str
) -> str | None:
    if phase == "backward" and backend.backward is Backend.backward:
        return "this backend is forward only"
    if phase == "backward" and backend.read_rows is Backend.read_rows:
        return "this backend has no read_rows, without which its backward cannot be verified"
    has_weight_gradients = backend.read_weight_gradients is not Backend.read_weight_gradients
    if phase == "backward" and workload.weight_gradients and not has_weight_gradients:
        return "this backend does not compute --weight-gradients: it has no read_weight_gradients"
    if workload.weights_dtype not in backend.weights_dtypes:
        is_quantised = workload.weights_dtype not in FLOAT_DTYPES
        hint = "; quantised rows need --backend fbgemm-nbit" if is_quantised else ""
        return (
            f"this backend stores {', '.join(backend.weights_dtypes)} rows, not "
            f"{workload.weights_dtype}{hint}"
        )
    if workload.placement not in backend.placements:
        return f"this backend has no --placement {workload.placement}"
    if workload.placement != "device" and device.type != "cuda":
        return f"--placement {workload.placement} needs a CUDA device"
    return backend.unsupported(workload, device, phase)
