"""Every verification tries the corners of variable batches, unless the backend declines them."""

import math

import numpy as np
import pytest
import torch

from embbench.backends.torch.bag import TorchBag
from embbench.notes import CheckNote
from embbench.worker.loading import load_backend
from embbench.worker.service import failure_of
from embbench.worker.verify.mistakes import Trait
from embbench.worker.verify.tolerance import Stage, WrongResultError
from embbench.workload.build import build
from embbench.workload.edges import edges_of, few_rows
from embbench.workload.presets import PRESETS, preset_fields
from tests.support.functions import plain
from tests.support.helpers import QUICK, TINY, failure, measured, surveyed, tiny


def has_empty_bags(batch):
    return bool((batch.offsets.diff() == 0).any())


class WrongWhenEmpty(TorchBag):
    def _pool(self, group, part):
        return super()._pool(group, part) + (part.offsets.diff() == 0).unsqueeze(1)


class DeclinesUnevenBags(WrongWhenEmpty):
    @classmethod
    def unsupported(cls, workload, device, phase):
        return "needs bags of one length" if any(workload.bag_std) else None


class WrongWithAnIdleRank(DeclinesUnevenBags):
    def forward(self, batch):
        ranks = np.sum(batch.batch_size_per_feature_per_rank, axis=0)
        return super().forward(batch) + (0 in ranks)


class WrongOnOneSample(TorchBag):
    def forward(self, batch):
        return super().forward(batch) + (len(batch.offsets) == self.workload.features + 1)


class TrainsWronglyWhenEmpty(TorchBag):
    def backward(self, batch, output, gradient):
        super().backward(batch, output, gradient.roll(8) if has_empty_bags(batch) else gradient)


class RaisesWithoutBags(TorchBag):
    def forward(self, batch):
        if 0 in map(sum, batch.batch_size_per_feature_per_rank):
            raise ValueError("nothing to reshape")
        return super().forward(batch)


class SizedByItsWorkload(TorchBag):
    def forward(self, batch):
        assert batch.batch_size_per_feature_per_rank == list(map(list, self.workload.batch_sizes))
        return super().forward(batch)


@pytest.mark.parametrize(
    ("kernel", "phase", "edge", "stage"),
    [
        ("WrongWhenEmpty", "forward", 0, Stage.EDGE),
        ("WrongWhenEmpty", "backward", 0, Stage.TRAINING),
        ("WrongWithAnIdleRank", "forward", 1, Stage.EDGE),
        ("WrongOnOneSample", "forward", 2, Stage.EDGE),
        ("TrainsWronglyWhenEmpty", "step", 0, Stage.PROBES),
    ],
)
def test_a_kernel_that_is_wrong_only_in_a_corner(kernel, phase, edge, stage):
    assert measured(f"{__name__}:{kernel}", tiny(), [phase], process=1)
    error = failure(f"{__name__}:{kernel}", tiny(), [phase])
    assert (error.stages[0], error.stages[-1]) == (Stage.EDGE, stage)
    assert edges_of(tiny())[edge].corners in str(error)
    assert (error.mistakes.shared().get(Trait.LENGTH) == (0, 0)) == (kernel == "WrongWhenEmpty")


def test_a_wrong_result_gives_the_edge_batch():
    assert str(failure(f"{__name__}:WrongWithAnIdleRank", tiny(), ["forward"])).startswith(
        "on an edge batch with ranks with no samples and a feature with no bags "
        "(batch sizes 0,3,0,2,0;0,0,0,0,0), "
    )


def test_an_exception_names_the_edge_batch():
    with pytest.raises(ValueError, match="reshape") as raised:
        measured(f"{__name__}:RaisesWithoutBags", tiny(), ["forward"])
    assert "on an edge batch with ranks with no samples" in failure_of(raised.value).reason


def test_a_kernel_may_size_itself_by_its_workload():
    assert len(measured(f"{__name__}:SizedByItsWorkload", tiny())) == 3


def test_a_decline_is_shown(cli):
    kernel = f"--backend={__name__}:DeclinesUnevenBags"
    result = cli("run", kernel, *TINY, *QUICK, "--phase=forward", "-o", "r.json")
    assert result.code == 0
    assert "empty and uneven bags, which it declines: needs bags of one length" in result.said
    (case,) = cli("show", "r.json", "--format=json").json["cases"]
    assert "edges-declined" in [note["kind"] for note in case["caveats"]]


@pytest.mark.parametrize("backend", ["torch", "fbgemm", "fbgemm-nbit", "triton"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_built_in_backends_take_every_edge(backend, device, monkeypatch):
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda", raising=False)
    changes = [{}, {"layout": "padded"}, {"optimizer": "adam"}, {"weight_decay": 0.1}]
    changes.append({"layout": "padded", "weights_dtype": "int4"})
    workloads = [build(preset_fields("small") | fields) for fields in changes]
    workloads += [tiny(), tiny(batch_sizes=[[5]]), tiny(feature_tables=[0, 0], weight_decay=0.1)]
    cases = [case for workload in workloads for case in surveyed(backend, workload, device=device)]
    assert any(case.is_open for case in cases)
    assert CheckNote.EDGES_DECLINED.kind not in {n.kind for c in cases for n in c.record.caveats}


@pytest.mark.parametrize("preset", PRESETS)
def test_an_edge_workload_describes_its_batch(preset):
    real = build(preset_fields(preset))
    for edge in edges_of(real):
        workload, batch = edge.workload, edge.batch()
        assert set(workload.dim) == set(real.dim)
        assert batch.matrix.tolist() == list(map(list, workload.batch_sizes))
        for feature in np.flatnonzero(np.diff(batch.index_starts)):
            lengths = np.diff(batch.offsets_of(feature))
            figures = (workload.bag_size[feature], workload.bag_std[feature])
            assert figures == pytest.approx((lengths.mean(), lengths.std()))
            rows = workload.rows[workload.feature_tables[feature]]
            assert batch.indices[batch.span_of(feature)].max() == rows - 1


def test_the_edges_of_a_large_model_are_small():
    model = tiny(features=2000, ranks=128, dim=list(range(4, 8004, 4)), rows=10**7)
    for edge in edges_of(model):
        assert edge.workload.features <= 8 and len(edge.batch().indices) < 1000
        assert {4, 8000} <= set(edge.workload.dim) and max(edge.workload.rows) < 2000


@pytest.mark.parametrize(
    "rows", [[2000], [2**20] * 4, [1004, 77, 8 * 10**6 + 7], [2000] * 8, [3, 10**6, 512]]
)
def test_cut_tables_and_their_stack_stay_aligned(rows):
    real = tiny(features=len(rows), rows=rows)
    for tables, fewest in ((range(len(rows)), 16), (sorted({0, len(rows) - 1}), 128)):
        cut = few_rows(real, tables, fewest)
        assert max(cut) < 3 * 1024 and sum(cut) % math.gcd(sum(rows), 1024) == 0
        if len(set(rows)) == 1:
            assert all(each % math.gcd(rows[0], 1024) == 0 for each in cut)


def declining(needs):
    def function(weight, indices, offsets):
        if not needs(len(weight), offsets.diff()):
            raise NotImplementedError("not written for this")
        return plain(weight, indices, offsets)

    return function


rows_in_64s = declining(lambda rows, _: rows % 64 == 0)
bags_in_eights = declining(lambda _, lengths: len(lengths) % 8 == 0)
short_bags = declining(lambda _, lengths: lengths.max() <= 32)


@pytest.mark.parametrize(
    ("name", "fields", "declined_edges"),
    [
        ("rows_in_64s", {"features": 8, "batch_size": 2, "rows": 2000}, 0),
        ("bags_in_eights", {"batch_sizes": [[40, 24], [8, 56]], "bag_size": 40}, 3),
        ("short_bags", {}, 1),
    ],
)
def test_a_function_may_depend_on_what_the_workload_has(name, fields, declined_edges):
    target, workload = f"{__name__}:{name}", tiny(**fields)
    (case,) = surveyed(target, workload, ["step"])
    assert case.is_open and measured(target, workload, ["step"])
    notes = " ".join(note.text for note in case.record.caveats)
    assert sum(edge.corners in notes for edge in edges_of(workload)) == declined_edges


class Lazy(torch.Tensor):
    pass


class ReturnsASubclass(TorchBag):
    def forward(self, batch):
        return super().forward(batch).as_subclass(Lazy)


class ReturnsSparse(TorchBag):
    def forward(self, batch):
        return super().forward(batch).to_sparse()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [("ReturnsASubclass", "Lazy; .* no subclass"), ("ReturnsSparse", "sparse_coo")],
)
def test_only_a_plain_dense_tensor_is_an_output(kernel, words):
    with pytest.raises(WrongResultError, match=words):
        measured(f"{__name__}:{kernel}", tiny(), ["forward"])


def bags_of_five(weight, indices, offsets):
    if (offsets.diff() != 5).any():
        raise NotImplementedError("five lookups in every bag")
    return weight[indices].unflatten(0, (-1, 5)).sum(dim=1)


def test_a_function_for_one_bag_length_declines_only_the_uneven_edge():
    target, fixed = f"{__name__}:bags_of_five", tiny(bag_size=5)
    assert len(measured(target, fixed)) == 3
    backend, device = load_backend(target), torch.device("cpu")
    reasons = [backend.unsupported(edge.workload, device, "forward") for edge in edges_of(fixed)]
    assert reasons == [
        "the function does not implement this case: five lookups in every bag",
        None,
        None,
    ]
