"""The `torch` backend's way to spread values on a GPU."""

import numpy as np
import pytest
import torch

from embbench.backends.torch import repeats as torch_repeats
from tests.support.helpers import EDGE_SHAPES, tiny, verified

SHAPES = EDGE_SHAPES | {
    "int32": {"index_dtype": "int32", "dim": [8, 16]},
    "weight gradients": {"weighted": True, "weight_gradients": True, "bag_size": 0.5},
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch_repeats, "searches", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for holder in (torch, torch.Tensor):
        monkeypatch.setattr(holder, "repeat_interleave", None)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_phase_is_right_without_repeat_interleave(as_on_a_gpu, shape):
    assert verified("torch", tiny(batches=1, **SHAPES[shape])).samples_us


def test_the_host_never_reads_the_device():
    """A meta tensor has no values, so any read would raise."""
    meta = torch.device("meta")
    assert torch_repeats.searches(meta)
    assert torch_repeats.repeat(np.array([7, 8, 9]), np.array([5, 0, 2]), meta).shape == (7,)
    offsets = torch.empty(4, dtype=torch.int32, device=meta)
    assert torch_repeats.bag_of_each_lookup(offsets, 1000).shape == (1000,)
