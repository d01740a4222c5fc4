"""A failure says how much is wrong, what the wrong values share, and where the first one is."""

import re
from dataclasses import replace

import pytest
import torch

from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.checks import check_output
from embbench.worker.verify.mistakes import Comparison, Likeness, Trait
from embbench.worker.verify.tolerance import Stage, WrongResultError, check
from tests.support import wrong_kernels
from tests.support.helpers import failure, numbered_batches, tiny

SIZES = {"batch_sizes": [[20, 6], [3, 40]], "feature_names": ["user", "item"], "rows": 300}


def error_of(kernel, phase="forward", process=0, **fields):
    module = __name__ if kernel in globals() else wrong_kernels.__name__
    return failure(f"{module}:{kernel}", tiny(**SIZES | fields), [phase], process=process)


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
    ("kernel", "fields", "shared", "likeness"),
    [
        ("DropsTheLastBag", {}, {Trait.LAST_IN_FEATURE: 1, Trait.RANK: 1}, (Likeness.ZEROS, "")),
        ("WrongOnRankOne", {}, {Trait.RANK: 1}, (Likeness.MULTIPLE, "2")),
        ("WrongInATail", {}, {Trait.FEATURE: 1}, None),
        ("WrongOnLongBags", {"bag_std": 2}, {Trait.LONGER_THAN: 4}, None),
        ("FeatureMajor", {}, {}, (Likeness.REORDERED, "")),
        ("FeatureMajor", {"output_dtype": "bf16"}, {}, (Likeness.REORDERED, "")),
        ("SlightlyOff", {"pooling": "mean"}, {}, (Likeness.MULTIPLE, "1.001")),
    ],
)
def test_what_wrong_bags_share(kernel, fields, shared, likeness, process):
    mistakes = error_of(kernel, process=process, **fields).mistakes
    assert (mistakes.shared(), mistakes.likeness()) == (shared, likeness)
    assert mistakes.columns() == ((6, 7) if kernel == "WrongInATail" else None)


@pytest.mark.parametrize("process", [0, 1])
def test_the_place_of_a_wrong_lookup(process):
    first = error_of("WrongOnOneLookup", process=process, pooling="none").mistakes.first
    assert first == {"feature": 0, "rank": 1, "sample": 1, "lookup": 64, "column": 0}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_wrong_rows_are_not_taken_for_another_order(dtype):
    fields = {"bag_size": 1, "weights_dtype": dtype, "batch_sizes": [[900], [900]]}
    mistakes = error_of("ReadsOtherRows", **fields).mistakes
    assert (mistakes.wrong_items, mistakes.items) == (1800, 1800)
    assert (mistakes.shared(), mistakes.likeness()) == ({}, None)


@pytest.mark.parametrize(
    ("kernel", "fields", "trait"),
    [
        ("SkipsUpdate", {}, Trait.NOT_UPDATED),
        (
            "DecaysEveryRow",
            {"rows": [300, 10**5], "batch_sizes": [[2], [0]]},
            Trait.NEVER_LOOKED_UP,
        ),
        ("GradientTimes2", {}, Trait.WRONG_AMOUNT),
        ("DropsDuplicates", {}, Trait.REPEATED),
    ],
)
def test_what_wrong_rows_share(kernel, fields, trait):
    assert trait in error_of(kernel, "backward", **fields).mistakes.shared()


class MovesARowLater(TorchBag):
    """Of the batches here, only the first step's crafted one looks the last row up."""

    steps = 0

    def backward(self, batch, output, gradient):
        super().backward(batch, output, gradient)
        self.steps += 1
        self._groups[8].weights[-1] += self.steps == 3


def test_a_row_that_no_recent_step_touched():
    mistakes = error_of("MovesARowLater", "backward", process=1, rows=10**5).mistakes
    assert mistakes.shared()[Trait.UNTOUCHED] and mistakes.first["row"] == 10**5 - 1


@pytest.mark.parametrize(
    ("kernel", "phase", "fields", "words"),
    [
        (
            "DropsTheLastBag",
            "forward",
            {},
            "2 of 69 bags are wrong (16 values), all of them last in their feature and on rank 1. "
            "They hold zeros. The first is feature user, rank 1, sample 5, column 0: 0 where",
        ),
        ("WrongInATail", "forward", {}, "all of them in feature item. Only columns 6 to 7 are"),
        ("WrongOnLongBags", "forward", {"bag_std": 2}, "all of them longer than 4 lookups"),
        (
            "WrongOnOneLookup",
            "forward",
            {"pooling": "none", "layout": "padded"},
            "It is feature user, sample 21 of the padded batch, lookup 64 of the feature, column 0",
        ),
        ("SlightlyOff", "forward", {"pooling": "mean"}, "The reference uses mean pooling"),
        ("GradientTimes2", "backward", {"optimizer": "adam", "max_gradient": 2}, "adam, gradients"),
    ],
)
def test_how_a_reason_is_worded(kernel, phase, fields, words):
    assert words in str(error_of(kernel, phase, **fields))


class MissesTheLastRow(TorchBag):
    def forward(self, batch):
        return super().forward(replace(batch, indices=batch.indices.clamp(max=10**5 - 2)))


class Ascends(TorchBag):
    def backward(self, batch, output, gradient):
        super().backward(batch, output, -gradient)


def test_a_reason_blames_a_cache_or_a_scale_only_if_that_is_the_fault():
    assert error_of("MissesTheLastRow", rows=10**5).stages == [Stage.CRAFTED]
    assert error_of("CachesByAddress", rows=10**5).stages == [Stage.SAME_MEMORY]
    assert Trait.WRONG_AMOUNT not in error_of("Ascends", "backward").mistakes.shared()


def test_one_ranks_samples_are_not_taken_for_whole_features():
    workload, device = tiny(batch_sizes=[[6], [4]]), torch.device("cpu")
    tables = Tables(workload, device)
    kernel = LoadedBackend(TorchBag, workload, tables, [numbered_batches(workload)[0]], device)
    inputs = kernel.inputs[0]
    output = kernel.backend.forward(inputs.batch)
    output[[0, 6 * 8]] += 1
    with pytest.raises(WrongResultError) as raised:
        check_output(inputs, output, tables.exact_rows, process=0, only_rank=1)
    assert raised.value.mistakes.shared() == {Trait.FIRST_ON_RANK: 1}
    assert raised.value.mistakes.first == {"feature": 0, "rank": 1, "sample": 0, "column": 0}


def off_by(error):
    expected = torch.full((1, 2), -0.0518241, dtype=torch.float64)
    return Comparison(expected + error, expected, torch.zeros(1, 1), lambda: {"row": torch.ones(1)})


def test_values_that_are_right_at_a_second_reading_still_fail():
    with pytest.raises(WrongResultError, match="right when they were read again"):
        check(tiny(), [off_by(1)], [off_by(0)])


def test_a_value_and_its_reference_never_read_alike():
    with pytest.raises(WrongResultError) as raised:
        check(tiny(), [off_by(1e-11)])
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
    likeness, _ = error_of(kernel, output_dtype=output_dtype, **fields).mistakes.likeness()
    assert likeness is Likeness.CLOSE
