"""Remembering inputs and finishing late gain a kernel nothing."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from embbench.backends.torch.bag import TorchBag
from embbench.errors import UserError
from embbench.worker.clocks.late_threads import finish_late_work_ns
from embbench.worker.verify.tolerance import WrongResultError
from tests.support.helpers import fake_cpu_clock, measured, tiny, workload

SHAPES = [
    {"batch_sizes": [[20, 9], [0, 31]], "bag_size": 3, "bag_std": 2},
    {"batch_sizes": [[20, 9], [0, 40]], "layout": "padded", "weighted": True, "dim": [4, 12]},
    {"batch_sizes": [[30], [30]], "pooling": "none", "layout": "padded", "index_dtype": "int32"},
    {"batch_sizes": [[1]], "bag_size": 1},
    {"batch_sizes": [[1], [2]], "bag_size": 4},
]


class Records(TorchBag):
    batches = []  # noqa: RUF012  # each test replaces it

    def forward(self, batch):
        self.batches.append((batch.indices.tolist(), batch.offsets.tolist()))
        return super().forward(batch)


def timed_inputs(monkeypatch, shape, phase, **settings):
    """All inputs that a kernel was given, and among them those of the 30 samples."""
    monkeypatch.setattr(Records, "batches", [])
    fields = {"rows": 10_000, "dim": 4, "batches": 1} | shape
    target = f"{__name__}:Records"
    measured(target, workload(**fields), [phase], process=1, min_samples=30, **settings)
    checks_afterwards = 2 if phase == "forward" else 1
    return Records.batches, Records.batches[-30 - checks_afterwards : -checks_afterwards]


def bags_of(indices, offsets):
    return Counter(tuple(indices[start:end]) for start, end in pairwise(offsets))


@pytest.mark.parametrize("phase", ["forward", "step"])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_sample_sees_an_earlier_input(monkeypatch, shape, phase):
    every, samples = timed_inputs(monkeypatch, shape, phase)
    assert [every.count(sample) for sample in samples] == [1] * 30


def test_fresh_inputs_are_the_same_work(monkeypatch):
    every, samples = timed_inputs(monkeypatch, SHAPES[0], "forward")
    for indices, offsets in samples:
        assert sorted(indices[: offsets[29]]) == sorted(every[0][0][: offsets[29]])
        assert sorted(indices) == sorted(every[0][0])
    _, steps = timed_inputs(monkeypatch, SHAPES[0], "step")
    assert all(bags_of(*step) == bags_of(*every[0]) for step in steps)


def test_not_even_a_drawn_bag_repeats(monkeypatch):
    _, samples = timed_inputs(monkeypatch, {"batch_sizes": [[50]], "bag_size": 8}, "forward")
    assert len({frozenset(bag) for sample in samples for bag in bags_of(*sample)}) == 30 * 50


def test_two_sides_get_the_same_samples_however_long_they_warm_up(monkeypatch):
    _, quick = timed_inputs(monkeypatch, SHAPES[0], "step", warmup_calls=1)
    _, slow = timed_inputs(monkeypatch, SHAPES[0], "step", warmup_calls=7)
    assert quick == slow


class PutsOff(TorchBag):
    """An update takes 1,000 us on the fake clock, and is done only when its rows are needed."""

    now_ns = 0
    pending = None
    backwards = 0

    def catch_up(self, *, is_charged=True):
        if self.pending:
            PutsOff.now_ns += 1_000_000 * is_charged
            super().backward(*self.pending)
        self.pending = None

    def forward(self, batch):
        self.catch_up()
        return super().forward(batch)

    def backward(self, *step):
        self.pending = step
        self.backwards += 1

    def read_rows(self, table, rows):
        self.catch_up()
        return super().read_rows(table, rows)


class PutsOffLater(PutsOff):
    def backward(self, *step):
        super().backward(*step)
        if self.backwards < 10:
            self.catch_up()


class ReadsCheaply(PutsOff):
    """Stands for a kernel that updates only the rows that are read, and the rest in forward."""

    owed_ns = 0

    def forward(self, batch):
        PutsOff.now_ns += self.owed_ns
        self.owed_ns = 0
        return super().forward(batch)

    def backward(self, *step):
        super().backward(*step)
        self.catch_up(is_charged=False)
        self.owed_ns = 1_000_000


def test_an_update_that_is_put_off_is_charged_to_backward(monkeypatch):
    fake_cpu_clock(monkeypatch, lambda: PutsOff.now_ns)
    times = measured(f"{__name__}:PutsOff", tiny(), ["backward"])["backward"].samples_us
    assert set(times) == {1000}


@pytest.mark.parametrize("kernel", ["PutsOffLater", "ReadsCheaply"])
def test_an_update_that_cannot_be_charged_fails(monkeypatch, kernel):
    fake_cpu_clock(monkeypatch, lambda: PutsOff.now_ns)
    with pytest.raises(UserError, match="of work to the next call"):
        measured(f"{__name__}:{kernel}", tiny(), ["backward"], min_samples=12)


def test_work_on_a_python_thread_is_waited_for():
    done = threading.Event()

    def work():
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            pass
        done.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        pool.submit(work)
        assert finish_late_work_ns() > 0 and done.is_set()


class UsesAPool(TorchBag):
    def forward(self, batch):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().forward, batch).result()


def test_a_pool_that_is_waited_for_passes():
    assert len(measured(f"{__name__}:UsesAPool", tiny(), threads=1)) == 3


class HalfAnOutputWhenTimed(TorchBag):
    """Skips one feature on any input that it has not been checked on."""

    def forward(self, batch):
        output = super().forward(batch)
        if vars(self).setdefault("checked", batch) is not batch:
            output.view(-1)[-8:] = torch.nan
        return output


def test_a_kernel_cannot_tell_timed_inputs_from_checked_ones():
    with pytest.raises(WrongResultError):
        measured(f"{__name__}:HalfAnOutputWhenTimed", tiny(batches=1), ["forward"])
