import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embbench.backends import triton_kernels
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.triton_vbe import TritonVbe
from embbench.workload.batches import draw_batches
from tests.support.helpers import EDGE_SHAPES, QUICK, TINY, tiny, verified

GPU_TILES = "tests.support.triton_variants:GpuTiles"
interpreted = pytest.mark.skipif(
    not TritonVbe.simulated, reason="with a GPU, tests/gpu runs the kernels"
)
SHAPES = EDGE_SHAPES | {
    "wide rows": {"dim": [300, 5], "bag_size": 2},
    "one hot row": {"rows": 1, "batch_sizes": [[4]], "bag_size": 64},
    "many tiles of short rows": {"batch_sizes": [[300, 0, 10]], "bag_size": 1},
}


@interpreted
@pytest.mark.parametrize("shape", SHAPES)
def test_edge_shapes(shape):
    assert verified(GPU_TILES, tiny(batches=1, **SHAPES[shape])).samples_us


@interpreted
@settings(max_examples=20)
@given(
    st.fixed_dictionaries(
        {
            "dim": st.lists(st.sampled_from([1, 6, 8, 32]), min_size=2, max_size=2),
            "feature_tables": st.permutations([0, 0, 1]),
            "rows": st.sampled_from([2, 40]),
            "bag_size": st.floats(0, 12),
            "bag_std": st.floats(0, 4),
            "ranks": st.integers(1, 3),
            "pooling": st.sampled_from(["sum", "mean"]),
            "weighted": st.booleans(),
            "layout": st.sampled_from(["vbe", "padded"]),
            "weights_dtype": st.sampled_from(["fp32", "fp16", "bf16"]),
            "output_dtype": st.sampled_from(["fp32", "fp16", "bf16"]),
            "index_dtype": st.sampled_from(["int32", "int64"]),
            "optimizer": st.sampled_from(["sgd", "rowwise-adagrad"]),
        }
    )
)
def test_random_workloads(fields):
    assert verified(
        GPU_TILES, tiny(features=3, batch_size=6, batch_std=3, batches=1, **fields)
    ).samples_us


@interpreted
def test_addresses_beyond_32_bits():
    """Only the touched page of this 4 GB table is ever given memory."""
    weights, output = torch.empty(2**28 + 8, 8, dtype=torch.half), torch.zeros(8)
    weights[-1] = torch.arange(8)
    inputs = [[[0, 1, 0]], [[0, 1], [0, 1], [0, 0]]]
    indices, offsets = (torch.tensor(values, dtype=torch.int32) for values in ([2**28 + 7], [0, 1]))
    shape = {"MEAN": False, "WEIGHTED": False, "ALIGN": 8, "BAGS": 2, "IN_FLIGHT": 1, "COLUMNS": 8}
    triton_kernels.pool[1, 1](
        weights, *map(torch.tensor, inputs), indices, offsets, None, output, 1, 1, 0, **shape
    )
    assert output.tolist() == list(range(8))


def test_the_host_never_reads_the_device_and_forward_is_one_launch(monkeypatch):
    """A meta tensor has no values, so any read would raise."""
    launches, meta, workload = [], torch.device("meta"), tiny(dim=[8, 16], bag_size=40)

    class Launch:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, grid):
            return lambda *arguments, **constants: launches.append(self.name)

    for name in ("pool", "transpose", "sum_chunks", "update"):
        monkeypatch.setattr(triton_kernels, name, Launch(name))
    backend = TritonVbe(workload, Tables(workload, meta), meta)
    batch = to_device(workload, draw_batches(workload)[0], meta)
    output = backend.forward(batch)
    assert launches == ["pool"]
    backend.start_training()
    backend.backward(batch, output, output)
    assert launches == ["pool", "transpose", "sum_chunks", "update"]


@pytest.mark.parametrize(
    ("capability", "fields"),
    [
        (80, {"dim": 128, "bag_size": 20}),
        (
            90,
            {
                "dim": 128,
                "bag_size": 20,
                "weights_dtype": "bf16",
                "weighted": True,
                "pooling": "mean",
            },
        ),
        (90, {"dim": 16, "bag_size": 20, "optimizer": "sgd", "weighted": True}),
        (
            80,
            {
                "dim": 8,
                "bag_size": 1,
                "weights_dtype": "fp16",
                "index_dtype": "int32",
                "optimizer": "sgd",
            },
        ),
        (90, {"dim": [8, 512], "output_dtype": "bf16"}),
    ],
)
def test_kernels_compile_with_vector_loads(monkeypatch, tmp_path, capability, fields):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [
        sys.executable,
        "-m",
        "tests.support.triton_variants",
        str(capability),
        json.dumps(fields),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = json.loads(done.stdout)
    assert len(built) == 4 and all(kernel["cubin_bytes"] > 1000 for kernel in built.values())
    assert built["pool"]["vector_loads"] >= 2 and built["update"]["vector_loads"] >= 2


def test_interpreted_times_are_marked_and_never_judged(cli, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = cli("run", *TINY, *QUICK, "--backend=triton", "-o", "r.json")
    assert result.code == 0 and "triton   backward  meaningless" in result.out
    assert {
        case["verdict"]
        for case in cli("compare", "r.json", "r.json", "--format=json").json["cases"]
    } == {"inconclusive"}
    assert cli("show", "r.json", "--format=bencher").json == {}
    monkeypatch.delenv("TRITON_INTERPRET")
    assert cli("run", *TINY, *QUICK, "--backend=triton").is_refusal("needs a GPU")
