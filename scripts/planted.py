"""The real kernels, slowed by a factor from a module `slowdown`, or else PLANTED_SLOWDOWN.

With PLANTED_IN, only the forward of that workload is slowed. Used by calibrate.py.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter

import torch

from embbench import Backend, Batch
from embbench.backends.fbgemm.training import FbgemmTraining
from embbench.backends.torch.bag import TorchBag

if find_spec("slowdown"):
    _FACTOR = import_module("slowdown").FACTOR
else:
    _FACTOR = float(os.environ.get("PLANTED_SLOWDOWN", "1"))
_ONLY_IN = os.environ.get("PLANTED_IN")


@contextmanager
def _stretched(factor: float) -> Iterator[None]:
    start = perf_counter()
    yield
    end = start + (perf_counter() - start) * factor
    while perf_counter() < end:
        pass


class _Slowed(Backend):
    def forward(self, batch: Batch) -> torch.Tensor:
        with _stretched(_FACTOR if _ONLY_IN in (None, self.workload.name) else 1):
            return super().forward(batch)  # type: ignore[safe-super]

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        with _stretched(1 if _ONLY_IN else _FACTOR):
            super().backward(batch, output, gradient)


class Fbgemm(_Slowed, FbgemmTraining):
    pass


class Torch(_Slowed, TorchBag):
    pass
