from embbench.worker.clocks.clock import Sample
from embbench.worker.sampling import Sampler


class FakeClock:
    def __init__(self):
        self.seconds = 0.0
        self.calls = []

    def time_batch(self, batch):
        self.calls.append(batch)
        self.seconds += 0.01
        return {"phase": Sample(float(len(self.calls)))}

    def probes(self):
        return {"probe": self.seconds}


def sampled(seconds):
    clock = FakeClock()
    sampler = Sampler(clock.time_batch, clock.probes, 3, lambda: clock.seconds)
    sampler.run(seconds)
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
        [0, 0, 1, 2],
        [2, 3, 4],
        None,
    )
    assert measurement.probes_us == {"probe": 0.025}
