"""Remembering inputs and skipping unchecked work gain a kernel nothing."""

from collections import Counter
from itertools import pairwise

import pytest
import torch

from embbench.backends.torch.bag import TorchBag
from embbench.worker.verify.tolerance import Stage
from tests.support.helpers import failure, is_a_sample, measured, tiny, workload

SHAPES = [
    {"batch_sizes": [[20, 9], [0, 31]], "bag_size": 3, "bag_std": 2},
    {"batch_sizes": [[20, 9], [0, 40]], "layout": "padded", "weighted": True, "dim": [4, 12]},
    {"batch_sizes": [[30], [30]], "pooling": "none", "layout": "padded", "index_dtype": "int32"},
    {"batch_sizes": [[1]], "bag_size": 1},
    {"batch_sizes": [[1], [2]], "bag_size": 4},
]


class Records(TorchBag):
    batches = []  # noqa: RUF012  # each test replaces them
    samples = []  # noqa: RUF012

    def forward(self, batch):
        self.batches.append((batch.indices.tolist(), batch.offsets.tolist()))
        if is_a_sample():
            self.samples.append(self.batches[-1])
        return super().forward(batch)


def timed_inputs(monkeypatch, shape, phase, **settings):
    """All inputs that a kernel was given, and among them those of the 30 samples."""
    monkeypatch.setattr(Records, "batches", [])
    monkeypatch.setattr(Records, "samples", [])
    fields = {"rows": 10_000, "dim": 4, "batches": 1} | shape
    target = f"{__name__}:Records"
    measured(target, workload(**fields), [phase], process=1, min_samples=30, **settings)
    return Records.batches, Records.samples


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


def test_no_step_gives_its_rows_an_earlier_gradient_or_its_negative(monkeypatch):
    sizes, row_gradients = [], TorchBag._row_gradients

    def record(*arguments):
        rows, sums = row_gradients(*arguments)
        if is_a_sample():
            sizes.append(sums.abs())
        return rows, sums

    monkeypatch.setattr(TorchBag, "_row_gradients", record)
    timed_inputs(monkeypatch, SHAPES[0], "step")
    sizes = torch.stack(sizes).flatten(1)
    assert len(sizes) == 30 and torch.pdist(sizes, p=1).min() > 0.1 * sizes.shape[1]


@pytest.mark.parametrize("fields", [{}, {"max_gradient": 0.5}])
def test_timed_steps_cancel_so_that_rows_stay_small(monkeypatch, fields):
    largest, backward = [], TorchBag.backward

    def record(self, *step):
        backward(self, *step)
        if is_a_sample():
            largest.append(float(self.read_rows(0, torch.arange(50)).abs().max()))

    monkeypatch.setattr(TorchBag, "backward", record)
    fields = {"batch_sizes": [[40]], "batches": 1, "optimizer": "sgd"} | fields
    measured("torch", tiny(**fields), ["step"], process=1, min_samples=300)
    assert max(largest[200:]) < 1.5 * max(largest[:30])


def test_reads_do_not_tell_a_kernel_which_rows_are_checked(monkeypatch):
    asked, read_rows = set(), TorchBag.read_rows

    def record(self, table, rows):
        if not Records.samples:
            asked.update((table, row) for row in rows.tolist())
        return read_rows(self, table, rows)

    monkeypatch.setattr(TorchBag, "read_rows", record)
    shape = {"batch_sizes": [[30]] * 40, "bag_size": 5}  # more tables than the reference follows
    indices, _ = timed_inputs(monkeypatch, shape, "step")[1][0]
    assert {(place // 150, row) for place, row in enumerate(indices)} <= asked


class HalfAnOutputWhenTimed(TorchBag):
    """Skips one feature on any input that it has not been checked on."""

    def forward(self, batch):
        output = super().forward(batch)
        if vars(self).setdefault("checked", batch) is not batch:
            output.view(-1)[-8:] = torch.nan
        return output


def test_a_kernel_cannot_tell_timed_inputs_from_checked_ones():
    assert failure(f"{__name__}:HalfAnOutputWhenTimed", tiny(batches=1), ["forward"]).mistakes


class SkipsSomeBags(TorchBag):
    """In samples, leaves the bags that are empty or very long unwritten."""

    def _pool(self, group, part):
        pooled, lengths = super()._pool(group, part), part.offsets.diff()
        if is_a_sample():
            pooled[(lengths == 0) | (lengths > 1024)] = 9
        return pooled


@pytest.mark.parametrize(
    "fields", [{"bag_size": 1500}, {"batch_sizes": [[30], [2]], "layout": "padded"}]
)
def test_long_and_empty_bags_of_samples_are_watched(fields):
    error = failure(f"{__name__}:SkipsSomeBags", tiny(**fields), ["forward"], min_samples=30)
    assert error.stages == [Stage.TIMED_CALL]


class FillsWhenRead(torch.overrides.TorchFunctionMode):
    job = None

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        job, FillsWhenRead.job = FillsWhenRead.job, None
        if job:
            job()
        return function(*arguments, **(keywords or {}))


class LazyByMode(TorchBag):
    def forward(self, batch):
        output = torch.zeros(7 * 8)
        FillsWhenRead.job = lambda: output.copy_(TorchBag.forward(self, batch))
        return output


def test_a_torch_mode_cannot_fill_in_the_output_off_the_clock():
    with FillsWhenRead():
        assert failure(f"{__name__}:LazyByMode", tiny(), ["forward"]).stages == [Stage.TIMED_CALL]
