"""The real kernels, slowed down by the factor in PLANTED_SLOWDOWN. Used by calibrate.py."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from embbench.backends.fbgemm_training import FbgemmTraining
from embbench.backends.protocol import Backend, Batch
from embbench.backends.torch_bag import TorchBag

_FACTOR = float(os.environ.get("PLANTED_SLOWDOWN", "1"))


@contextmanager
def _stretched() -> Iterator[None]:
    start = perf_counter()
    yield
    end = start + (perf_counter() - start) * _FACTOR
    while perf_counter() < end:
        pass


class _Slowed(Backend):
    def forward(self, batch: Batch) -> torch.Tensor:
        with _stretched():
            return super().forward(batch)

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        with _stretched():
            super().backward(batch, output, gradient)


class Fbgemm(_Slowed, FbgemmTraining):
    pass


class Torch(_Slowed, TorchBag):
    pass
