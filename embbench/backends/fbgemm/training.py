"""FBGEMM's stock training modules with their defaults: the fused one, and the dense one that
TorchRec uses for data-parallel tables.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch.overrides import TorchFunctionMode

from embbench.backends.fbgemm.limits import training_limits
from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE, Backend, Batch, Region
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.notes import CPU_VBE
from embbench.workload.byte_counts import Footprint, element_bytes, table_bytes
from embbench.workload.spec import BOUNDS_CHECK_MODES, BOUNDS_CHECK_VARIABLE, Workload

BOUNDS_CHECK = {"bounds-check": "checks bounds in a separate pass"}
_DENSE_STEP = {"dense-step": "makes a gradient of each whole table, and updates every row"}
_ALIGNMENT_BYTES = 16  # that batch_index_select_dim0 needs of its input
# Since Linux 5.14; where it fails, zero_() faults the pages in one by one.
_MADV_POPULATE_WRITE = 23
_LARGE_BYTES = 2**24
_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "rowwise-adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "adam": EmbOptimType.ADAM,
}


def location(workload: Workload, device: torch.device) -> Any:
    if device.type == "cpu":
        return EmbeddingLocation["HOST"]
    on_gpu = {"device": "DEVICE", "uvm": "MANAGED", "uvm-cached": "MANAGED_CACHING"}
    return EmbeddingLocation[on_gpu[workload.placement]]


def _mode_in_effect(workload: Workload) -> str:
    """The module prefers its variable to its argument."""
    if exported := os.environ.get(BOUNDS_CHECK_VARIABLE):
        mode: int = BoundsCheckMode(int(exported))
        return BOUNDS_CHECK_MODES[mode]
    return workload.bounds_check_mode


def _overruled_mode(workload: Workload) -> str | None:
    """The variable may replace the default, but not a mode that the workload asks for."""
    asked, in_effect = workload.bounds_check_mode, _mode_in_effect(workload)
    if asked in (Workload.bounds_check_mode, in_effect):
        return None
    return (
        f"{BOUNDS_CHECK_VARIABLE} would overrule the workload's bounds check, {asked}; "
        f"unset it, or use --bounds-check-mode {in_effect}"
    )


def _places(workload: Workload) -> dict[int, int]:
    """Each table's place in the module, whose backward needs them in their features' order."""
    in_order = dict.fromkeys([*workload.feature_tables, *range(workload.tables)])
    return {table: place for place, table in enumerate(in_order)}


def common_arguments(workload: Workload, device: torch.device) -> dict[str, Any]:
    """Those that the inference module takes too."""
    return {
        "pooling_mode": PoolingMode[workload.pooling.upper()],
        "output_dtype": SparseType(workload.output_dtype),
        "bounds_check_mode": BoundsCheckMode(BOUNDS_CHECK_MODES.index(workload.bounds_check_mode)),
        "cache_load_factor": workload.cache_ratio,
        "device": device,
    }


def build_module(workload: Workload, device: torch.device) -> Any:
    places = _places(workload)
    if workload.dense:
        return _build_dense_module(workload, places, device)
    memory = location(workload, device)
    compute = ComputeDevice.CPU if device.type == "cpu" else ComputeDevice.CUDA
    decay_mode = workload.weight_decay_mode if workload.weight_decay else "none"
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.rows[table], workload.dim[table], memory, compute) for table in places],
        feature_table_map=[places[table] for table in workload.feature_tables],
        weights_precision=SparseType(workload.weights_dtype),
        optimizer=_OPTIMIZERS[workload.optimizer],
        stochastic_rounding=workload.stochastic_rounding,
        use_experimental_tbe=workload.experimental_tbe,
        weight_decay=workload.weight_decay,
        weight_decay_mode=WeightDecayMode[decay_mode.upper()],
        gradient_clipping=workload.max_gradient > 0,
        max_gradient=workload.max_gradient or 1.0,
        learning_rate=LEARNING_RATE,
        eps=EPSILON,
        beta1=ADAM_BETAS[0],
        beta2=ADAM_BETAS[1],
        embedding_table_index_type=TORCH_DTYPES[workload.index_dtype],
        embedding_table_offset_type=TORCH_DTYPES[workload.index_dtype],
        **common_arguments(workload, device),
    )


class PrefaultedZeros(TorchFunctionMode):
    """Makes a large torch.zeros on the host about twice as fast, by asking Linux for all its pages
    in one call. The tensors, and the size of their pages, are the same as without it.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.zeros or kwargs.keys() - {"device", "dtype"}:
            return func(*args, **kwargs)
        tensor = torch.empty(*args, **kwargs)
        if (
            sys.platform == "linux"
            and tensor.untyped_storage().device.type == "cpu"
            and tensor.nbytes >= _LARGE_BYTES
        ):
            first_page = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(first_page), ctypes.c_size_t(tensor.nbytes), _MADV_POPULATE_WRITE
            )
        return tensor.zero_()


class FbgemmTraining(Backend):
    weights_dtypes = ("fp32", "fp16")
    placements = ("device", "uvm", "uvm-cached")
    honours = ("bounds_check_mode", "weight_decay", "max_gradient")
    always_holds_state = True

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        return (
            build_limit(device)
            or next(training_limits(workload, device.type, phase), None)
            or _overruled_mode(workload)
        )

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        gradient_bytes = table_bytes(workload) if workload.dense and trains else 0
        if device.type != "cpu" or workload.layout != "vbe":
            return gradient_bytes
        # Its CPU kernels have no VBE, so offsets, output and gradient are padded to the most bags.
        row = sum(workload.feature_dims) * element_bytes(workload.output_dtype)
        padded_bytes = Footprint(workload).most_bags * (row * (1 + trains) + 8 * workload.features)
        return gradient_bytes + int(padded_bytes)

    @classmethod
    def extra_work(cls, workload: Workload, device: torch.device, phase: str) -> dict[str, str]:
        if workload.dense:
            return {} if phase == "forward" else _DENSE_STEP
        if phase == "forward":
            return {} if _mode_in_effect(workload) == "none" else BOUNDS_CHECK
        # The CPU kernels take the setting, and round to nearest all the same.
        is_stochastic = workload.stochastic_rounding and device.type != "cpu"
        if is_stochastic and workload.weights_dtype == "fp16":
            return {"stochastic-rounding": "rounds updated rows stochastically"}
        return {}

    @classmethod
    def caveats(cls, workload: Workload, device: torch.device) -> dict[str, str]:
        if workload.layout != "vbe" or device.type != "cpu":
            return {}
        return {
            CPU_VBE: "FBGEMM's VBE time on a CPU is mostly metadata work, "
            "and does not predict its time on a GPU."
        }

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        with PrefaultedZeros() if device.type == "cpu" else nullcontext():
            self._module = build_module(workload, device)
        placed: list[torch.Tensor] = self._module.split_embedding_weights()
        self._weights = dict(zip(_places(workload), placed, strict=True))
        for table, weights in self._weights.items():
            tables.fill(table, weights)
        self._feature_dims = workload.feature_dims
        if workload.dense:  # its gradient has the rows' type
            self.narrow_sums = ("backward",)
        self._needs_flush = False
        self._trains_with_adam = False
        self._steps = 0
        self._feature_requires_grad = None
        if workload.weighted and not workload.weight_gradients:
            # Without these zeros FBGEMM computes the gradient, whatever requires_grad says.
            self._feature_requires_grad = torch.zeros(
                workload.features, dtype=torch.int32, device=device
            )

    def forward(self, batch: Batch) -> torch.Tensor:
        # The module counts every forward call as one of Adam's steps, even if no backward follows.
        if self._trains_with_adam and self._module.iter_cpu.item() != self._steps:
            self._module.set_optimizer_step(self._steps)
            self._module.iter_cpu.fill_(self._steps)  # the copy that its kernel is given
        matrix = batch.batch_size_per_feature_per_rank if self.workload.layout == "vbe" else None
        sample_weights = batch.per_sample_weights
        if self.workload.weight_gradients and sample_weights is not None:
            # A new autograd leaf leaves the batch as it is, and starts without a gradient.
            sample_weights = self._leaf = sample_weights.detach().requires_grad_()
        output: torch.Tensor = self._module(
            batch.indices,
            batch.offsets,
            sample_weights,
            feature_requires_grad=self._feature_requires_grad,
            batch_size_per_feature_per_rank=matrix,
        )
        return output

    def start_training(self) -> None:
        self._trains_with_adam = self.workload.optimizer == "adam"

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        output.backward(gradient)
        self._steps += 1
        self._needs_flush = not self.workload.dense
        if self.workload.dense:  # as the optimizer of the job's dense layers would
            weights = self._module.weights
            weights.data.add_(weights.grad, alpha=-LEARNING_RATE)
            weights.grad = None
        if self.workload.weight_gradients:
            self._weight_gradients = self._leaf.grad

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        if self._needs_flush:  # a UVM cache holds updated rows back
            self._module.flush()
            self._needs_flush = False
        return self._weights[table][rows]

    def read_weight_gradients(self) -> torch.Tensor:
        assert self._weight_gradients is not None
        return self._weight_gradients

    def regions(self) -> list[Region]:
        return [(self._module, "_generate_vbe_metadata", "metadata")]

    def expand(self, block: torch.Tensor, bags: list[int], inverse: torch.Tensor) -> torch.Tensor:
        """With the operator that TorchRec uses."""
        if self.workload.output_dtype == "bf16":  # which the operator lacks on a GPU
            return super().expand(block, bags, inverse)
        features, samples = inverse.shape
        if block.data_ptr() % _ALIGNMENT_BYTES:  # a real rank receives it in a new buffer
            block = block.clone()
        full: torch.Tensor = torch.ops.fbgemm.batch_index_select_dim0(
            block, inverse.view(-1), [samples] * features, bags, self._feature_dims, True
        )
        return full.view(samples, -1)


def build_limit(device: torch.device) -> str | None:
    import fbgemm_gpu

    if device.type == "cuda" and getattr(fbgemm_gpu, "__variant__", None) == "cpu":
        return (
            "the installed FBGEMM is the CPU build; "
            "`embbench doctor` gives the command that replaces it"
        )
    return None


class _CpuVbeDense(DenseTableBatchedEmbeddingBagsCodegen):  # type: ignore[misc]
    """The CPU kernel ignores a matrix without a word. So this does for it what the fused module
    does on a CPU: it pads each feature with empty bags, and copies the real bags' rows out.
    """

    def forward(self, indices: Any, offsets: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        matrix = kwargs.pop("batch_size_per_feature_per_rank")
        sizes = torch.tensor(matrix).sum(dim=1, keepdim=True)
        bags = torch.arange(int(sizes.max())).minimum(sizes) + sizes.cumsum(0) - sizes
        padded = torch.cat([offsets[bags.view(-1)], offsets[-1:]])
        features = super().forward(indices, padded, *args, **kwargs).split(self.dims, dim=1)
        blocks = [
            [output[start:end].reshape(-1) for start, end in pairwise(accumulate(row, initial=0))]
            for output, row in zip(features, matrix, strict=True)
        ]
        return torch.cat([block for of_rank in zip(*blocks, strict=True) for block in of_rank])


def _build_dense_module(workload: Workload, places: dict[int, int], device: torch.device) -> Any:
    """On a GPU it takes the current device, which a worker has set."""
    on_cpu = device.type == "cpu"
    is_padded_here = on_cpu and workload.layout == "vbe"
    module = (_CpuVbeDense if is_padded_here else DenseTableBatchedEmbeddingBagsCodegen)(
        [(workload.rows[table], workload.dim[table]) for table in places],
        [places[table] for table in workload.feature_tables],
        SparseType(workload.weights_dtype),
        PoolingMode[workload.pooling.upper()],
        on_cpu,
        SparseType(workload.output_dtype),
    )
    module.dims = workload.feature_dims
    return module
