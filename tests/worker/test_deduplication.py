from dataclasses import replace

import numpy as np
import pytest
import torch

from embbench.analysis.estimates import Estimate
from embbench.analysis.findings import break_even
from embbench.backends.protocol import Backend
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.backends.torch.bag import TorchBag
from embbench.commands.explain.deduplication import of_one_batch
from embbench.launch.workers import WorkerError
from embbench.worker.sites import Expanding, SingleProcess
from embbench.workload.batches import HostBatch
from embbench.workload.inputs import timed_batches
from embbench.workload.repeats import deduplicated
from tests.support.deduplication import compared
from tests.support.fake_client import serve_in_process
from tests.support.helpers import fake_cpu_clock, load_workloads, task, tiny


@pytest.fixture(autouse=True)
def workers_in_this_process(monkeypatch):
    serve_in_process(monkeypatch)


def test_the_full_batch_repeats_each_bag_and_fills_an_absent_feature_with_empty_ones():
    batch = HostBatch(np.array([[2, 0], [4, 1]]), np.arange(8), np.arange(7) + 10)
    full = deduplicated(batch, None).repeated()
    assert full.matrix.tolist() == [[4, 1], [4, 1]]
    assert full.indices.tolist() == [10, 10, 11, 11, 12, 13, 14, 15, 16]
    assert np.diff(full.offsets).tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1, 1]


def test_a_fixed_batch_of_deduplicated_ranks_is_taken_apart_again():
    batch = HostBatch(np.array([[4]]), np.arange(5), np.arange(4))
    full = deduplicated(batch, (1, np.array([[1, 0, 1, 1]]))).repeated()
    assert full.indices.tolist() == [0, 0, 1, 1, 3, 2, 3, 3]
    assert not deduplicated(batch, (0, np.array([[0, 1, 2]]))).is_real


@pytest.mark.parametrize("backend", ["fbgemm", "torch"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"weighted": True, "optimizer": "sgd"},
        {"optimizer": "sgd", "max_gradient": 0.01},
        {"pooling": "mean", "weights_dtype": "fp16", "output_dtype": "fp16"},
    ],
)
def test_the_two_ways_are_right(backend, fields):
    workload = tiny(batch_sizes=[[2, 0, 0], [8, 3, 0]], dim=[8, 16], **fields)
    forward, step = compared(backend, workload, with_extremes=not fields)
    assert (forward.vbe_lookups, step.repeated_lookups) == (39, 57)
    assert step.ratio == pytest.approx(step.repeated_us / step.vbe_us)


def test_expanding_vbes_output_gives_that_of_the_repeated_lookups():
    workload, cpu = tiny(batch_sizes=[[2, 0, 0], [8, 3, 0]], dim=[8, 16]), torch.device("cpu")
    real = deduplicated(timed_batches(workload)[0], None)
    ways = [real, real.without_repeats(), real.all_repeats()]
    assert [len(way.batch.indices) for way in ways] == [39, 57, 9]
    for way in ways:
        vbe = task("torch", of_one_batch(workload, way.batch, "vbe"))
        vbe = replace(vbe, inverse_indices=way.inverse_indices)
        padded = task("torch", of_one_batch(workload, way.repeated(), "padded"))
        expanding, repeated = Expanding(vbe, cpu, None), SingleProcess(padded, cpu, None)
        outputs = [
            s.kernel.backend.forward(s.kernel.inputs[0].batch) for s in (expanding, repeated)
        ]
        assert torch.equal(torch.cat(expanding.expanded(outputs[0])), outputs[1])


@pytest.mark.parametrize("phase", ["forward", "step"])
def test_the_expansion_is_timed_with_vbe(monkeypatch, phase):
    now_ns, right = [0], TorchBag.expand

    def spend(gradient=None):
        now_ns[0] += 10**6

    def slow(self, *arguments):
        spend()
        full = right(self, *arguments)
        if full.requires_grad:
            full.register_hook(spend)
        return full

    def clock():
        now_ns[0] += 1000
        return now_ns[0]

    fake_cpu_clock(monkeypatch, clock)
    monkeypatch.setattr(TorchBag, "expand", slow)
    (found,) = compared("torch", tiny(), [phase], with_extremes=False)
    passes = 2 if phase == "step" else 1
    assert found.vbe_us == pytest.approx(2 * passes * 1000, rel=0.01)  # on two ranks
    assert found.repeated_us < 10


@pytest.mark.parametrize("wrong", ["rows", "gradients"])
def test_a_wrong_expansion_gets_no_time(monkeypatch, wrong):
    def expand(self, *arguments):
        full = Backend.expand(self, *arguments)
        return full.flip(0) if wrong == "rows" else 2 * full - full.detach()

    monkeypatch.setattr(TorchBag, "expand", expand)
    with pytest.raises(WorkerError, match="wrong result: `expand`"):
        compared("torch", tiny(), ["step"])


def test_saved_inverse_indices_give_the_real_duplication(tmp_path):
    batch = {"indices": torch.arange(7), "lengths": torch.tensor([5, 1, 1]), "matrix": [[2], [1]]}
    torch.save(
        batch | {"inverse_indices": torch.tensor([[0, 0, 1, 0], [0] * 4])}, tmp_path / "t.pt"
    )
    (found,) = compared("torch", load_workloads([str(tmp_path / "t.pt")], {})[0], ["forward"])
    assert (found.is_captured, found.repeated_lookups) == (True, 3 * 5 + 1 + 4)


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_difference_gets_no_time(monkeypatch, method):
    right = getattr(TorchBag, method)

    def wrong(self, batch, *others):
        if self.workload.layout == "vbe":
            return right(self, batch, *others)
        return right(self, batch, others[0], -others[1]) if others else right(self, batch) * 1.1

    monkeypatch.setattr(TorchBag, method, wrong)
    with pytest.raises(WorkerError, match="wrong result"):
        compared("torch", tiny())


def test_an_output_of_another_type_gets_no_time(monkeypatch):
    right, dtypes = TorchBag.forward, {"vbe": torch.float32, "padded": torch.float64}
    monkeypatch.setattr(
        TorchBag, "forward", lambda self, batch: right(self, batch).to(dtypes[self.workload.layout])
    )
    with pytest.raises(WorkerError, match="float64"):
        compared("torch", tiny())


@pytest.mark.parametrize("layout", ["vbe", "padded"])
@pytest.mark.parametrize("phase", ["forward", "step"])
def test_a_kernel_that_goes_wrong_while_it_is_timed_gets_no_time(monkeypatch, phase, layout):
    right, calls = TorchBag.forward, []

    def wrong_after_a_while(self, batch):
        calls.append(self.workload.layout)
        is_wrong = self.workload.layout == layout and calls.count(layout) > 3
        return right(self, batch) * (1.1 if is_wrong else 1)

    monkeypatch.setattr(TorchBag, "forward", wrong_after_a_while)
    with pytest.raises(WorkerError, match="wrong result"):
        compared("torch", tiny(), [phase], with_extremes=False)
    assert calls.count(layout) > 4


@pytest.mark.parametrize(
    ("relative_times", "expected"),
    [
        ({1000: 1.5, 250: 0.75, 10: 0.5}, 2),
        ({1000: 3, 500: 2, 100: 0.4}, 4),
        ({1000: 0.9, 10: 0.2}, 1),
        ({1000: 9, 10: 1.1}, None),
    ],
)
def test_the_break_even_lies_where_the_times_cross(relative_times, expected):
    exact = {
        lookups: Estimate(1 / time, low=1 / time, high=1 / time)
        for lookups, time in relative_times.items()
    }
    assert break_even(exact, 1000) == (expected and pytest.approx((expected,) * 3))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_fbgemm_expands_only_what_its_gpu_operator_takes(monkeypatch, dtype):
    from embbench.backends.fbgemm.training import FbgemmTraining  # registers the operator

    expand, blocks = torch.ops.fbgemm.batch_index_select_dim0, []

    def recording(block, *others):
        blocks.append((block.data_ptr() % 16, block.dtype))
        return expand(block, *others)

    monkeypatch.setattr(torch.ops.fbgemm, "batch_index_select_dim0", recording)
    workload = tiny(batch_sizes=[[2, 1], [1, 3]], dim=4, output_dtype=dtype)
    # FBGEMM's own lookup has no bf16 on a CPU, so only the expansion is tried with it.
    workload, cpu = replace(workload, output_dtype="fp16"), torch.device("cpu")
    backend = FbgemmTraining(workload, Tables(workload, cpu), cpu)
    backend.workload = replace(workload, output_dtype=dtype)
    misaligned = torch.arange(13, dtype=TORCH_DTYPES[dtype])[1:]
    full = backend.expand(misaligned, [2, 1], torch.tensor([[1, 0], [0, 0]]))
    assert full.tolist() == [[5, 6, 7, 8, 9, 10, 11, 12], [1, 2, 3, 4, 9, 10, 11, 12]]
    assert set(blocks) == ({(0, torch.float16)} if dtype == "fp16" else set())
