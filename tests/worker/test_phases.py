"""What each phase times, on a clock that only the kernel moves."""

import pytest

from embbench.backends.torch.bag import TorchBag
from embbench.report.settings import Settings
from embbench.worker.clocks import cpu
from embbench.worker.phases import PHASES, phase_groups
from embbench.worker.survey import describe
from tests.support.helpers import fake_cpu_clock, measured, tiny


class Spends(TorchBag):
    """Takes 10 us to look up, 30 more when it also sorts for training, and 200 to update."""

    now_ns = 0
    updates = 0
    is_training = False

    def start_training(self):
        super().start_training()
        self.is_training = True

    def forward(self, batch):
        Spends.now_ns += 40_000 if self.is_training else 10_000
        return super().forward(batch)

    def backward(self, batch, output, gradient):
        Spends.now_ns += 200_000
        Spends.updates += 1
        super().backward(batch, output, gradient)


@pytest.fixture(autouse=True)
def kernel_clock(monkeypatch):
    fake_cpu_clock(monkeypatch, lambda: Spends.now_ns)
    monkeypatch.setattr(cpu, "last_level_cache_bytes", lambda: 1024)


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_step_holds_the_training_forward_that_no_other_phase_times(cache):
    found = measured(f"{__name__}:Spends", tiny(), cache=cache)
    times = {phase: set(one.samples_us) for phase, one in found.items()}
    assert times == {"forward": {10}, "backward": {200}, "step": {240}}


def test_step_costs_no_more_iterations_than_backward_alone():
    def updates(phases):
        Spends.updates = 0
        measured(f"{__name__}:Spends", tiny(), phases)
        return Spends.updates

    assert updates(["backward", "step"]) == updates(["backward"]) > 0


def test_iterations_are_shared_only_where_they_measure_the_same():
    assert phase_groups(PHASES, Settings("cpu", cache="warm")) == [
        ("forward",),
        ("backward", "step"),
    ]
    apart = [("forward",), ("backward",), ("step",)]
    assert phase_groups(PHASES, Settings("cpu", cache="cold")) == apart
    assert phase_groups(PHASES, Settings("cuda:0", cache="warm")) == apart


def test_a_step_moves_the_bytes_of_both_passes():
    traffic = describe(tiny()).traffic
    assert traffic["step"].total == traffic["forward"].total + traffic["backward"].total
