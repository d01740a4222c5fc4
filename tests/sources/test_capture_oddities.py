"""What FBGEMM accepts is replayed as it ran, or is said."""

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen as Inference,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import embbench
from embbench.workload.inputs import timed_batches
from tests.support.helpers import load_workloads, verified

HOST = EmbeddingLocation.HOST


def training(*rows, **options):
    specs = [(count, 8, HOST, ComputeDevice.CPU) for count in rows]
    return SplitTableBatchedEmbeddingBagsCodegen(specs, **options)


def inference(*dtypes, kind=Inference, rows=10, **options):
    specs = [(f"table{n}", rows, 64, SparseType(dtype), HOST) for n, dtype in enumerate(dtypes)]
    module = kind(specs, device="cpu", **options)
    module.fill_random_weights()
    return module


@pytest.fixture
def replay(tmp_path):
    def captured(module, *lists, dtype=torch.int64, **flags):
        with embbench.capture(module, tmp_path / "c.npz") as result:
            module(*(torch.tensor(one, dtype=dtype) for one in lists))
        (workload,) = load_workloads([str(tmp_path / "c.npz")], flags)
        backend = (workload.backends or ["fbgemm"])[0]
        assert verified(backend, workload, workload.phases or ["forward", "backward"]).samples_us
        batch = timed_batches(workload)[0]
        bags = [bag.tolist() for bag in np.split(batch.indices, batch.offsets[1:-1])]
        return workload, bags, " ".join(result.problems)

    return captured


def test_an_id_out_of_range_reads_row_0(replay):
    workload, bags, problems = replay(training(10, 1000), [1, 10, 500, -7], [0, 1, 2, 3, 4])
    assert bags == [[1], [0], [500], [0]]
    assert "2 ids lay outside" in problems and "2 ids" in workload.notes[0].text


def test_a_pruned_id_leaves_its_bag(replay):
    workload, bags, _ = replay(inference("int8"), [3, -1, 5, -1], [0, 2, 3, 4], dtype=torch.int32)
    assert bags == [[3], [5], []] and "2 pruned ids" in workload.notes[0].text
    assert (workload.index_dtype, workload.table_names) == ("int32", ("table0",))


@pytest.mark.parametrize("as_array", [True, False])
def test_remapped_ids_are_those_looked_up(replay, as_array):
    remapping = [torch.tensor([-1, -1, 1, -1, 0], dtype=torch.int32)]
    module = inference(
        "int4", rows=2, index_remapping=remapping, use_array_for_index_remapping=as_array
    )
    workload, bags, problems = replay(module, [4, 3, 2], [0, 2, 3], dtype=torch.int32)
    assert (bags, problems) == ([[0], [1]], "") and "remapped" in workload.notes[-1].text


def test_an_empty_shard(replay):
    workload, bags, problems = replay(training(0, 10), [3, 4], [0, 0, 0, 1, 2])
    assert (bags, problems) == ([[], [], [3], [4]], "") and "without rows" in workload.notes[0].text


def test_torchrecs_subclass_that_takes_lengths(replay):
    from torchrec.distributed.quant_embedding_kernel import (
        IntNBitTableBatchedEmbeddingBagsCodegenWithLength as WithLengths,
    )

    module = inference("int8", kind=WithLengths)
    assert replay(module, [1, 2, 3], [0, 1, 2], dtype=torch.int32)[1] == [[], [1], [2, 3]]


def test_a_subclass_that_passes_further_arguments_on(tmp_path):
    class PassesOn(Inference):
        def forward(self, indices, *others):
            return super().forward(indices, *others)

    module = inference("int8", kind=PassesOn)
    with embbench.capture(module, tmp_path / "c.npz"):
        module(torch.arange(2).int(), torch.arange(3).int(), torch.tensor([0.5, 2]))
    (workload,) = load_workloads([str(tmp_path / "c.npz")], {})
    assert timed_batches(workload)[0].weights.tolist() == [0.5, 2]


def test_a_subclass_that_takes_something_else_is_named(tmp_path):
    class TakesAPair(Inference):
        def forward(self, pair):
            return super().forward(*pair)

    module = inference("int8", kind=TakesAPair)
    with embbench.capture(module, tmp_path / "c.npz") as result:
        module((torch.arange(2).int(), torch.arange(3).int()))
        assert "does not take indices" in result.problems[0]


def test_the_dense_module_with_a_shared_table(replay):
    module = DenseTableBatchedEmbeddingBagsCodegen([(10, 8), (20, 8)], [0, 0, 1], use_cpu=True)
    workload, _, _ = replay(module, [1, 2, 15], [0, 1, 2, 3], optimizer="sgd")
    assert (workload.feature_tables, workload.notes) == ((0, 0, 1), ())
