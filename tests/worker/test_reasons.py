"""A failure says how much is wrong, what the wrong values share, and where the first one is."""

import re
from dataclasses import replace

import pytest
import torch

from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.sources.traces.replay import numbered_batches
from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import check_output
from embbench.worker.verify.tolerance import WrongResultError, check_close
from tests.support import wrong_kernels
from tests.support.helpers import measured, tiny

SIZES = {"batch_sizes": [[20, 6], [3, 40]], "feature_names": ["user", "item"], "rows": 300}


def reason(kernel, phase="forward", process=0, **fields):
    module = __name__ if kernel in globals() else wrong_kernels.__name__
    with pytest.raises(WrongResultError) as raised:
        measured(f"{module}:{kernel}", tiny(**SIZES | fields), [phase], process=process)
    return str(raised.value)


class DropsTheLastBag(TorchBag):
    def _pool(self, group, part):
        pooled = super()._pool(group, part)
        pooled[[25, -1]] = 0
        return pooled


class WrongOnRankOne(TorchBag):
    def forward(self, batch):
        output = super().forward(batch)
        output[23 * 8 :] *= 2
        return output


class WrongInATail(TorchBag):
    def _pool(self, group, part):
        pooled = super()._pool(group, part)
        pooled[26:, 6:] += 1
        return pooled


class WrongOnLongBags(TorchBag):
    def _pool(self, group, part):
        return super()._pool(group, part) + (part.offsets.diff() > 4).unsqueeze(1)


class ReadsOtherRows(TorchBag):
    def forward(self, batch):
        return super().forward(replace(batch, indices=(batch.indices + 1) % 300))


class WrongOnOneLookup(TorchBag):
    def forward(self, batch):
        output = super().forward(batch)
        output[64] += 1
        return output


@pytest.mark.parametrize("process", [0, 1])
@pytest.mark.parametrize(
    ("kernel", "fields", "words"),
    [
        (
            "DropsTheLastBag",
            {},
            "2 of 69 bags are wrong (16 values), all of them last in their feature and on rank 1. "
            "They hold zeros. The first is feature user, rank 1, sample 5, column 0: 0 where",
        ),
        ("WrongOnRankOne", {}, "all of them on rank 1. They are 2 times the right values."),
        ("WrongInATail", {}, "all of them in feature item. Only columns 6 to 7 are wrong."),
        ("WrongOnLongBags", {"bag_std": 2}, "all of them longer than 4 lookups"),
        ("FeatureMajor", {}, "They are the right values in another order."),
        ("FeatureMajor", {"output_dtype": "bf16"}, "in another order"),
        ("SlightlyOff", {"pooling": "mean"}, "They are 1.001 times the right values."),
        ("SlightlyOff", {"pooling": "mean"}, "uses mean pooling"),
        ("WrongOnOneLookup", {"pooling": "none"}, "feature user, rank 1, sample 1, lookup 64"),
    ],
)
def test_what_wrong_bags_share(kernel, fields, words, process):
    assert words in reason(kernel, process=process, **fields)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_wrong_rows_are_not_taken_for_another_order(dtype):
    said = reason("ReadsOtherRows", bag_size=1, weights_dtype=dtype, batch_sizes=[[900], [900]])
    assert "1,800 of 1,800 bags are wrong" in said
    assert not re.search("order|times|all of them", said)


@pytest.mark.parametrize(
    ("kernel", "fields", "words"),
    [
        ("SkipsUpdate", {}, "all of them not updated"),
        ("DecaysEveryRow", {"rows": [300, 10**5], "batch_sizes": [[2], [0]]}, "never looked up"),
        ("GradientTimes2", {}, "all of them moved the right way by a wrong amount"),
        ("DropsDuplicates", {}, "looked up more than once"),
        ("GradientTimes2", {"optimizer": "adam", "max_gradient": 2}, "is adam, gradients clip"),
    ],
)
def test_what_wrong_rows_share(kernel, fields, words):
    assert words in reason(kernel, "backward", **fields)


class MissesTheLastRow(TorchBag):
    def forward(self, batch):
        return super().forward(replace(batch, indices=batch.indices.clamp(max=10**5 - 2)))


class Ascends(TorchBag):
    def backward(self, batch, output, gradient):
        super().backward(batch, output, -gradient)


def test_a_reason_blames_a_cache_or_a_scale_only_if_that_is_the_fault():
    said = reason("MissesTheLastRow", rows=10**5)
    assert "both ends of each table" in said and not re.search("reused|same memory", said)
    assert "no work is reused" in reason("CachesByAddress", rows=10**5)
    assert not re.search("scale|amount", reason("Ascends", "backward"))


def test_one_ranks_samples_are_not_taken_for_whole_features():
    workload, device = tiny(batch_sizes=[[6], [4]]), torch.device("cpu")
    tables = Tables(workload, device)
    kernel = LoadedBackend(TorchBag, workload, tables, [numbered_batches(workload)[0]], device)
    inputs = Inputs(workload, kernel.host_batches[0], kernel.layouts[0], kernel.batches[0])
    output = kernel.backend.forward(inputs.batch)
    output[[0, 6 * 8]] += 1
    with pytest.raises(WrongResultError, match=r"first on their rank.* rank 1, sample 0"):
        check_output(inputs, output, tables.exact_rows, 1, 0, only_rank=1)


def test_a_value_and_its_reference_never_read_alike():
    expected = torch.full((1, 2), -0.0518241, dtype=torch.float64)
    with pytest.raises(WrongResultError, match="should not have changed") as raised:
        check_close(tiny(), expected + 1e-11, expected, torch.zeros(1, 1), lambda _: "row 5")
    value, right = re.search(
        r": (\S+) where the reference gives (\S+)\.", str(raised.value)
    ).groups()
    assert float(value) > float(right) == -0.0518241


class RoundsItsRowsToTheOutputsType(TorchBag):
    def __init__(self, workload, tables, device):
        super().__init__(workload, tables, device)
        for group in self._groups.values():
            group.weights.copy_(group.weights.to(self._output_dtype))


class RoundsItsWeightsToTheOutputsType(TorchBag):
    def forward(self, batch):
        weights = batch.per_sample_weights.to(self._output_dtype).float()
        return super().forward(replace(batch, per_sample_weights=weights))


@pytest.mark.parametrize("output_dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        ("RoundsItsRowsToTheOutputsType", {}),
        ("RoundsItsRowsToTheOutputsType", {"pooling": "mean", "bag_size": 40}),
        ("RoundsItsRowsToTheOutputsType", {"bag_size": 1}),  # which only an edge batch shows
        ("RoundsItsWeightsToTheOutputsType", {"weighted": True}),
    ],
)
def test_a_narrow_output_does_not_excuse_narrow_inputs(kernel, fields, output_dtype):
    assert "The largest error is only" in reason(kernel, output_dtype=output_dtype, **fields)
