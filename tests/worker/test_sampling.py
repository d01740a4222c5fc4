from itertools import cycle

import pytest

from embbench.report.settings import Settings
from embbench.worker.clocks.clock import Sample
from embbench.worker.sampling import Sampler


class FakeClock:
    def __init__(self):
        self.seconds = 0.0
        self.calls = []

    def time_batch(self, batch, is_sample):
        self.calls.append(batch)
        self.seconds += 0.01
        return {"phase": Sample(float(len(self.calls)))}

    def probes(self):
        return {"probe": self.seconds}


def sampled(seconds):
    clock = FakeClock()
    sampler = Sampler(clock.time_batch, clock.probes, 3, lambda: clock.seconds, lambda: 2.0)
    sampler.run(Settings(time_s=seconds))
    return clock.calls, sampler.measurements(None)["phase"]


def test_warm_up_goes_by_time_and_is_not_recorded():
    _, measurement = sampled(1.02)
    assert measurement.samples_us[0] == 27
    assert 102 <= len(measurement.samples_us) <= 105


def test_samples_are_whole_rotations_of_the_batches():
    calls, measurement = sampled(0.31)
    count = len(measurement.samples_us)
    assert calls[-count:] == [0, 1, 2] * (count // 3)


def test_a_slow_call_is_still_warmed_up_and_sampled_on_every_batch():
    calls, measurement = sampled(0)
    assert (calls, measurement.samples_us, measurement.gpu_activity) == (
        [0, 1, 2, 0, 1, 2],
        [4, 5, 6],
        None,
    )
    # The probes are taken after the warm-up, at 0.03 s, and after the samples, at 0.06 s.
    assert measurement.probes_us == {"probe": 0.045, "control": 2}


def test_controls_cancel_a_slow_spell_block_by_block():
    """The machine is at half speed for most of the time, and the kernel is ten controls long."""
    clock = FakeClock()

    def slowness():
        return 2 if clock.seconds < 0.9 else 1

    def time_batch(batch, is_sample):
        clock.seconds += 0.01
        return {"phase": Sample(100.0 * slowness())}

    sampler = Sampler(time_batch, dict, 3, lambda: clock.seconds, lambda: 10.0 * slowness())
    sampler.run(Settings(time_s=1))
    found = sampler.measurements(None)["phase"]
    assert set(found.samples_us) == {100, 200}
    assert found.probes_us == {"control": 20, "cpu": 20}


@pytest.mark.parametrize(("jitter", "stops"), [(0.001, True), (0.3, False)])
def test_sampling_stops_once_the_median_is_steady(jitter, stops):
    now, signs = [0.0], cycle([1, -1])

    def time_batch(number, is_sample):
        now[0] += 0.01
        return {"phase": Sample(100 * (1 + jitter * next(signs) * (1 + now[0])))}

    sampler = Sampler(time_batch, dict, 3, lambda: now[0], lambda: 2.0)
    sampler.run(Settings(time_s=0.2), {"phase": 0.005})
    assert len(sampler.measurements(None)["phase"].samples_us) == (6 if stops else 21)
