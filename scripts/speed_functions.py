"""The section of speed.py that times what embbench adds around a kernel that is a function."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from speed_common import CPU, FIELDS
from torch.nn.functional import embedding_bag

from embbench.backends.function import backend_of
from embbench.backends.protocol import Backend, to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.workload.build import build, parse_fields
from embbench.workload.inputs import timed_batches
from embbench.workload.spec import Workload

_TURNS = 100
_SHAPES: dict[str, dict[str, object]] = {
    "the main workload": FIELDS,
    "100 features on 8 ranks": {
        "features": 100,
        "ranks": 8,
        "batch_size": 8,
        "rows": 2000,
        "dim": 32,
        "bag_size": 5,
    },
    "the README's sizes": {"batch_sizes": "512,64;8,2048"},
}

_Seconds = dict[str, list[float]]


def pooled(weight: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The torch backend's own call, so that any difference in forward is embbench's."""
    return embedding_bag(
        indices, weight, offsets, mode="sum", include_last_offset=True, sparse=True
    )


def function_overhead(_: Path) -> None:
    for name, fields in _SHAPES.items():
        seconds = _in_turns(build(parse_fields(fields)))
        ms = {part: statistics.median(times) * 1e3 for part, times in seconds.items()}
        added = ms["function backward"] - ms["autograd"]
        print(
            f"a function on {name}: forward {ms['function forward']:.2f} ms, "
            f"{ms['function forward'] / ms['torch forward']:.2f}x torch's; backward "
            f"{ms['autograd']:.2f} ms in autograd and {added:.2f} ms in embbench, which is "
            f"{added / ms['torch backward']:.2f}x torch's backward"
        )


def _in_turns(workload: Workload) -> _Seconds:
    tables, batch = Tables(workload, CPU), to_device(workload, timed_batches(workload)[0], CPU)
    backends: dict[str, Backend] = {
        "torch": TorchBag(workload, tables, CPU),
        "function": backend_of(pooled, "pooled")(workload, tables, CPU),
    }
    seconds: _Seconds = defaultdict(list)
    for _ in range(_TURNS):
        for name, backend in backends.items():
            with _timing(seconds[f"{name} forward"]):
                output = backend.forward(batch)
    gradient = torch.randn_like(output)
    for backend in backends.values():
        backend.start_training()
    with patch("torch.autograd.grad", _timed(torch.autograd.grad, seconds["autograd"])):
        for _ in range(_TURNS):
            gradient.neg_()  # so that the steps cancel
            for name, backend in backends.items():
                output = backend.forward(batch)
                with _timing(seconds[f"{name} backward"]):
                    backend.backward(batch, output, gradient)
    return seconds


@contextmanager
def _timing(times: list[float]) -> Iterator[None]:
    start = time.thread_time()  # one thread does all the work, and a wait for a core is none of it
    yield
    times.append(time.thread_time() - start)


def _timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        with _timing(times):
            return function(*arguments, **keywords)

    return timed
