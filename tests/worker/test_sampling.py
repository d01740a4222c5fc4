from itertools import cycle
from statistics import median
from types import SimpleNamespace

import pytest

from embbench.report.settings import Settings
from embbench.worker import sampling
from embbench.worker.clocks.clock import Sample
from embbench.worker.sampling import Sampler


def sampler_of(time_batch, now, probes=dict, control=lambda: 2.0, draw_ahead=list, waited_ns=int):
    site = SimpleNamespace(batches=3, now=now, stopwatch=SimpleNamespace(probes=probes))
    sampler = Sampler(site, time_batch, draw_ahead, waited_ns)
    sampler._controls = SimpleNamespace(time_us=control)
    return sampler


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


def run(sampler, settings, steady_errors=None):
    sampler.warm_up(settings.warm_up_s, 3)
    sampler.run(settings, steady_errors)


def sampled(seconds):
    clock = FakeClock()
    sampler = sampler_of(clock.time_batch, lambda: clock.seconds, clock.probes)
    run(sampler, Settings(time_s=seconds))
    return clock.calls, sampler.measurement("phase", None, None)


def test_warm_up_goes_by_time_and_is_not_recorded():
    _, measurement = sampled(1.02)
    assert measurement.samples_us[0] == 27
    assert 102 <= len(measurement.samples_us) <= 105


def test_samples_are_whole_rotations_of_the_batches():
    calls, measurement = sampled(0.31)
    count = len(measurement.samples_us)
    assert calls[-count:] == [0, 1, 2] * (count // 3)


@pytest.mark.parametrize(("seconds", "count"), [(0.04, 3), (0.05, 6), (0.1, 9)])
def test_the_last_rotation_ends_as_near_to_the_time_as_it_can(seconds, count):
    assert len(sampled(seconds)[1].samples_us) == count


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

    sampler = sampler_of(time_batch, lambda: clock.seconds, control=lambda: 10.0 * slowness())
    run(sampler, Settings(time_s=1))
    found = sampler.measurement("phase", None, None)
    assert set(found.samples_us) == {100, 200}
    assert found.probes_us == {"control": 20, "cpu": 20}


@pytest.mark.parametrize(("jitter", "stops"), [(0.001, True), (0.3, False)])
def test_sampling_stops_once_the_median_is_steady(jitter, stops):
    now, signs = [0.0], cycle([1, -1])

    def time_batch(number, is_sample):
        now[0] += 0.01
        return {"phase": Sample(100 * (1 + jitter * next(signs) * (1 + now[0])))}

    sampler = sampler_of(time_batch, lambda: now[0])
    run(sampler, Settings(time_s=0.2), {"phase": 0.005})
    assert len(sampler.measurement("phase", None, None).samples_us) == (3 if stops else 21)


def crowded_samples(time_us, waits, **settings):
    """Calls take 1 ms of the sampling time, and `waits` says which of them lose their core."""
    calls, waited_ns, drawn = [0], [0], []

    def time_batch(number, is_sample):
        calls[0] += 1
        waited_ns[0] += 8_000_000 * waits(calls[0])
        assert not is_sample or drawn.pop(0) == number
        return {"phase": Sample(time_us(calls[0]) + number)}

    sampler = sampler_of(
        time_batch, lambda: calls[0] / 1000, draw_ahead=drawn.extend, waited_ns=lambda: waited_ns[0]
    )
    run(sampler, Settings(**settings), {"phase": 1.0})
    assert not drawn
    return sampler.measurement("phase", None, None).samples_us


def test_an_interrupted_sample_and_the_next_are_left_out():
    samples = crowded_samples(lambda call: 900 if call % 4 < 2 else 500, lambda call: call % 4 == 0)
    assert samples == [500, 501, 502] * (len(samples) // 3)
    assert len(samples) > 90  # it did not stop early, though any median counted as steady


def test_calls_that_are_always_interrupted_are_all_kept():
    assert len(crowded_samples(lambda call: 900, lambda call: True)) >= 198


def test_a_kernels_quick_calls_do_not_stand_for_its_long_ones():
    def is_long(call):
        return call % 7 < 4

    assert median(crowded_samples(lambda call: 9000 if is_long(call) else 100, is_long)) >= 9000


def test_as_many_samples_are_kept_as_were_asked_for():
    samples = crowded_samples(
        lambda call: 500, lambda call: call % 4 == 0, time_s=0, min_samples=60
    )
    assert len(samples) == 60


@pytest.mark.parametrize(
    ("growing_calls", "samples"), [({2, 4}, [3, 5, 6]), (range(99), [5, 6, 7])]
)
def test_a_few_samples_that_grew_the_heap_are_retaken(monkeypatch, growing_calls, samples):
    clock = FakeClock()

    def faults():
        return 10**5 * sum(call in growing_calls for call in range(1, len(clock.calls) + 1))

    monkeypatch.setattr(sampling, "_page_faults", faults)
    sampler = sampler_of(clock.time_batch, lambda: clock.seconds)
    sampler.warm_up(0, 1, retakes=3)
    sampler.run(Settings(time_s=0), None)
    assert sampler.measurement("phase", None, None).samples_us == samples
