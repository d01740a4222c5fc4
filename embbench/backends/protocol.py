"""What a backend is given and what it must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.workload.batches import HostBatch
from embbench.workload.draws import Ints
from embbench.workload.spec import FLOAT_DTYPES, OPTIMIZERS, POOLINGS, Workload, as_flags

# Large enough that one step shows in a 16-bit weight. None of these affects the time.
LEARNING_RATE = 0.5
EPSILON = 1e-8
ADAM_BETAS = (0.9, 0.999)

# Fields that a backend would ignore unless it was written for them, by the pass that they change.
_OPTIONAL_FIELDS = {"forward": ["bounds_check_mode"], "backward": ["weight_decay", "max_gradient"]}
_SPARE_BITS = {"fp16": 13, "bf16": 16}  # of an fp32 number, that these types lack
_DECAY_MODES = {"rowwise-adagrad": ("decouple", "l2"), "adam": ("decouple",)}  # as in FBGEMM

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
    weights = None if batch.weights is None else torch.from_numpy(batch.weights).to(device)
    # embedding_bag takes weights in the rows' type. They are cut to its digits, so that no
    # tolerance has to allow for rounding them, which would hide narrow sums.
    if weights is not None and workload.weights_dtype in _SPARE_BITS:
        mask = -1 << _SPARE_BITS[workload.weights_dtype]
        weights = (weights.view(torch.int32) & mask).view(torch.float32)
    return Batch(
        torch.from_numpy(batch.indices).to(device, index_dtype),
        torch.from_numpy(batch.offsets).to(device, index_dtype),
        weights,
        batch.matrix.tolist(),
        batch.index_starts.tolist(),
    )


def widens_rows(workload: Workload) -> bool:
    """Whether 16-bit rows have an output of another type."""
    return workload.weights_dtype in _SPARE_BITS and workload.output_dtype != workload.weights_dtype


def upload(table: Ints, device: torch.device) -> torch.Tensor:
    """Copies a small table without waiting for the device, as a copy from pageable memory may."""
    tensor = torch.from_numpy(table)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Backend(ABC):
    """One implementation of the lookup. `forward` is all that a subclass must have."""

    weights_dtypes: ClassVar[tuple[str, ...]] = FLOAT_DTYPES
    poolings: ClassVar[tuple[str, ...]] = POOLINGS
    optimizers: ClassVar[tuple[str, ...]] = OPTIMIZERS
    placements: ClassVar[tuple[str, ...]] = ("device",)
    # Which of "bounds_check_mode", "weight_decay" and "max_gradient" it follows.
    honours: ClassVar[tuple[str, ...]] = ()
    # The passes, "forward" or "backward", whose sums have only the precision of 16-bit rows, as
    # embedding_bag's do. The others must be as precise as the output's type.
    narrow_sums: tuple[str, ...] = ()
    simulated: ClassVar[bool] = False  # true under an interpreter, whose times mean nothing
    needs_gpu: ClassVar[bool] = False
    always_holds_state: ClassVar[bool] = False  # true if __init__ allocates the optimizer's state

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        """Why this case cannot run, or None. Asked before anything is allocated."""
        return None

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        """Memory that it needs beyond its tables and a few copies of a call's input and output."""
        return 0

    @classmethod
    def extra_work(cls, workload: Workload, device: torch.device, phase: str) -> dict[str, str]:
        """Timed work that other backends may not do, as clauses that follow the backend's name.

        Each key names a kind of work. Backends that give the same key are taken to do the same.
        """
        if phase in cls.narrow_sums and widens_rows(workload) and workload.pooling != "none":
            return {"narrow-sums": f"rounds its sums to {workload.weights_dtype}"}
        return {}

    @classmethod
    def caveats(cls, workload: Workload, device: torch.device) -> dict[str, str]:
        """What a reader of its times should know, as sentences. Each key names a kind of note."""
        return {}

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

    def expand(self, block: torch.Tensor, bags: list[int], inverse: torch.Tensor) -> torch.Tensor:
        """For `explain`: one rank's block of the VBE output, as `[samples, sum of dims]`.

        Feature f has `bags[f]` bags in the block, and sample s reads its bag `inverse[f, s]`.
        """
        dims = self.workload.feature_dims
        parts = block.split([count * dim for count, dim in zip(bags, dims, strict=True)])
        each_feature = zip(parts, dims, inverse, strict=True)
        return torch.cat(
            [part.view(-1, dim).index_select(0, rows) for part, dim, rows in each_feature], dim=1
        )


def decline(
    backend: type[Backend], workload: Workload, device: torch.device, phase: str
) -> str | None:
    trains = phase == "backward"
    if trains and backend.backward is Backend.backward:
        return "this backend is forward only"
    if trains and backend.read_rows is Backend.read_rows:
        return "this backend has no read_rows, without which its backward cannot be verified"
    has_weight_gradients = backend.read_weight_gradients is not Backend.read_weight_gradients
    if trains and workload.weight_gradients and not has_weight_gradients:
        return "this backend does not compute --weight-gradients: it has no read_weight_gradients"
    if workload.weights_dtype not in backend.weights_dtypes:
        is_quantised = workload.weights_dtype not in FLOAT_DTYPES
        hint = f", and quantised rows need --backend {INFERENCE_BACKEND}" if is_quantised else ""
        return (
            f"this backend stores {', '.join(backend.weights_dtypes)} rows, not "
            f"{workload.weights_dtype}; --weights-dtype sets another type{hint}"
        )
    for name in ("pooling", "optimizer", "placement") if trains else ("pooling", "placement"):
        asked, offered = getattr(workload, name), getattr(backend, f"{name}s")
        if asked not in offered:
            return f"this backend has no --{name} {asked}; use --{name} {' or '.join(offered)}"
    if workload.placement != "device" and device.type != "cuda":
        return f"--placement {workload.placement} needs a CUDA device; use --placement device"
    if trains and workload.weight_decay:
        if workload.optimizer not in _DECAY_MODES:
            return f"--optimizer {workload.optimizer} has no weight decay; use --weight-decay 0"
        if workload.weight_decay_mode not in _DECAY_MODES[workload.optimizer]:
            return "Adam's weight decay is decoupled; use --weight-decay-mode decouple"
    is_beyond_fp16 = workload.max_gradient > torch.finfo(torch.float16).max
    if trains and is_beyond_fp16 and workload.output_dtype == "fp16":
        return "--max-gradient is above the largest fp16 number; use --max-gradient 0"
    if ignored := [
        name
        for name in _OPTIONAL_FIELDS[phase]
        if name not in backend.honours and getattr(workload, name) != getattr(Workload, name)
    ]:
        asked, usual = as_flags(workload, ignored), as_flags(Workload, ignored)
        return f"this backend does not declare support for {asked} in its `honours`; use {usual}"
    if reason := backend.unsupported(workload, device, phase):
        return reason
    if backend.needs_gpu and device.type == "cpu" and not backend.simulated:
        return "this backend needs a GPU"
    return None
