"""What outlives a timed call splits the heap's freed blocks, and later calls pay for new pages."""

import gc

import pytest
import torch

from embbench.backends.registry import target_of
from embbench.report.settings import Settings
from embbench.worker.bench import Bench
from embbench.worker.messages import Task
from tests.support.helpers import tiny


def live_tensors():
    gc.collect()
    return sum(type(one) is torch.Tensor for one in gc.get_objects())


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_timed_calls_leave_no_tensor_behind(phase):
    settings = Settings(device="cpu", cache="warm")
    bench = Bench(Task(tiny(), "torch", target_of("torch"), (phase,), settings))
    bench.verify((phase,), 0)
    bench.take_turn(8, is_last=False)
    before = live_tensors()
    bench.take_turn(40, is_last=False)
    assert live_tensors() == before
