"""Tests for a real GPU."""

import pytest
import torch

from embbench.backends.protocol import to_device
from embbench.backends.registry import BUILT_IN
from embbench.backends.tables import Tables
from embbench.report.settings import Settings
from embbench.worker.bench import Bench
from embbench.worker.clocks import cuda, devices
from embbench.worker.loading import load_backend
from embbench.worker.messages import Task
from embbench.workload.inputs import timed_batches
from tests.support.helpers import tiny

DEVICE = torch.device("cuda:0")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_selftest_passes(cli):
    result = cli("selftest", f"--device={DEVICE}", "--format=json")
    assert [check for check in result.json["checks"] if check["status"] == "failed"] == []
    assert result.code == 0


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_our_backends_never_wait_for_the_device(request, name):
    pytest.importorskip(name)
    workload = tiny(bag_size=40)
    backend = load_backend(BUILT_IN[name].target)(workload, Tables(workload, DEVICE), DEVICE)
    batch = to_device(workload, timed_batches(workload)[0], DEVICE)
    backend.start_training()
    torch.cuda.set_sync_debug_mode("error")
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    output = backend.forward(batch)
    backend.backward(batch, output, output)
    assert output.device == DEVICE


def test_the_clock_waits_for_the_device():
    finished = torch.cuda.Event()
    clock = devices.clock_for(DEVICE, "cold")
    sample = clock.time(lambda: (cuda.spin(50_000_000), finished.record()))
    assert finished.query() and sample.host_us is not None


def test_both_clocks_count_a_side_stream_that_waits_for_nothing():
    clock = devices.clock_for(DEVICE, "warm")

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            cuda.spin(5_000_000)

    on_a_side_stream()
    spin_us = clock.time(lambda: cuda.spin(5_000_000)).elapsed_us
    assert clock.time(on_a_side_stream).elapsed_us > spin_us / 2
    assert clock.time_device(on_a_side_stream, hold_us=50_000) > spin_us / 2


def test_the_profile_finds_the_lookup():
    settings = Settings(str(DEVICE), cache="warm", time_s=0)
    bench = Bench(Task(tiny(), "torch", BUILT_IN["torch"].target, ("forward",), settings))
    bench.verify(("forward",), 0)
    assert "lookup" in [one.part for one in bench.profile(keep_events=False).profile.kernels]
