import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.backends.triton.kernels import pool
from embbench.backends.triton.vbe import FeatureClasses, Tiling, TritonVbe
from embbench.workload.inputs import timed_batches
from embbench.workload.layout import laid_out
from tests.support.helpers import EDGE_SHAPES, QUICK, TINY, tiny, verified
from tests.support.triton_variants import GpuTiles, SmallTiles

CPU = torch.device("cpu")
GPU_TILES = "tests.support.triton_variants:GpuTiles"
interpreted = pytest.mark.skipif(
    not TritonVbe.simulated, reason="with a GPU, tests/gpu runs the kernels"
)
SHAPES = EDGE_SHAPES | {
    "wide rows": {"dim": [300, 5], "bag_size": 2},
    "one hot row": {"rows": 1, "batch_sizes": [[4]], "bag_size": 64},
    "many tiles of short rows": {"batch_sizes": [[300, 0, 10]], "bag_size": 1},
}
SMALL_TILE_SHAPES = {
    "several tiles a program": {"batch_sizes": [[11, 0, 5], [1, 9, 2]], "bag_size": [1, 2]},
    "hot rows in two classes of width, one of two dims": {
        "batch_sizes": [[3], [3], [3]],
        "dim": [16, 4, 12],
        "rows": [2, 5, 1],
        "bag_size": [13, 5, 11],
        "pooling": "mean",
        "weighted": True,
    },
    "padded and weighted": {"dim": [20, 4], "rows": 3, "layout": "padded", "weighted": True},
}


def first_batch(workload, device=CPU):
    return to_device(workload, laid_out(workload, timed_batches(workload)[0]), device)


def assert_one_step_matches_torch(backend_class, workload, batch):
    """A small part of the interpreter's work in `verified`."""
    results = []
    for each in (backend_class, TorchBag):
        backend = each(workload, Tables(workload, CPU), CPU)
        output = backend.forward(batch)
        backend.start_training()
        gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        backend.backward(batch, output, gradient)
        tables = [backend.read_rows(t, torch.arange(rows)) for t, rows in enumerate(workload.rows)]
        results.append([output, *tables])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@interpreted
@pytest.mark.parametrize("shape", SHAPES)
def test_edge_shapes(shape):
    workload = tiny(batches=1, **SHAPES[shape])
    assert_one_step_matches_torch(GpuTiles, workload, first_batch(workload))


@interpreted
@pytest.mark.parametrize("shape", SMALL_TILE_SHAPES)
def test_programs_that_loop(shape):
    workload = tiny(batches=1, **SMALL_TILE_SHAPES[shape])
    assert_one_step_matches_torch(SmallTiles, workload, first_batch(workload))


@interpreted
@settings(max_examples=4)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3))
@example([3, 4, 5, 4, 16, 1])  # just short, just long, one chunk exactly, one block exactly
@example([3, 55, 2])  # lookups, chunks, blocks, chunks and lookups in one run
def test_runs_of_any_length_and_alignment(lengths):
    rows = torch.repeat_interleave(torch.tensor(lengths)).flip(0)
    workload = tiny(batch_sizes=[[len(rows)]], rows=len(lengths), bag_size=1, optimizer="sgd")
    batch = replace(first_batch(workload), indices=rows)
    assert_one_step_matches_torch(SmallTiles, workload, batch)


@interpreted
@settings(max_examples=5)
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
            "optimizer": st.sampled_from(["sgd", "rowwise-adagrad", "adagrad"]),
        }
    )
)
def test_random_workloads(fields):
    assert verified(
        GPU_TILES, tiny(features=3, batch_size=6, batch_std=3, batches=1, **fields)
    ).samples_us


@interpreted
def test_element_wise_adagrad_on_short_and_long_runs():
    shape = {"batch_sizes": [[4]], "rows": 5, "zipf": 2, "bag_size": 20, "dim": 6}
    assert verified(GPU_TILES, tiny(batches=1, optimizer="adagrad", **shape)).samples_us


@interpreted
def test_addresses_beyond_32_bits():
    """Only the touched page of this 4 GB table is ever given memory."""
    weights, output = torch.empty(2**28 + 8, 8, dtype=torch.half), torch.zeros(8)
    weights[-1] = torch.arange(8)
    features, cells = torch.tensor([0, 1, 0]), torch.tensor([0, 0, 1, 0, 0])
    indices, offsets = (torch.tensor(values, dtype=torch.int32) for values in ([2**28 + 7], [0, 1]))
    shape = {"MEAN": False, "ALIGN": 8, "BAGS": 2, "IN_FLIGHT": 1, "COLUMNS": 8}
    pool[1, 1](weights, output, features, indices, offsets, None, 0, cells, 0, 1, 1, **shape)
    assert output.tolist() == list(range(8))


def launches_of(workload):
    """A training step's launches, on meta tensors: they have no values, so any read would raise."""
    launches, meta = [], torch.device("meta")

    class Recording(GpuTiles):
        def launch(self, kernel, grid, *arguments, **constants):
            launches.append(SimpleNamespace(name=kernel.__name__, grid=grid, **constants))

    backend, batch = Recording(workload, Tables(workload, meta), meta), first_batch(workload, meta)
    output = backend.forward(batch)
    backend.start_training()
    backend.backward(batch, output, output)
    return launches


def test_the_host_never_reads_the_device_and_grids_are_bounded():
    launches = launches_of(tiny(batch_sizes=[[30_000]], rows=10**6, dim=128, bag_size=20))
    assert [launch.name for launch in launches] == [
        *("pool", "transpose", "find_runs"),
        *("update_short", "sum_chunks", "sum_blocks", "update_long"),
    ]
    strided = [one.grid for one in launches if one.name.startswith(("update", "sum_chunks"))]
    assert strided == [(Tiling().programs,)] * 3


def test_a_launch_for_each_class_of_width_and_bag_size():
    shape = {"dim": [8, 128, 8, 96, 8], "bag_size": [1, 20, 9, 30, 1]}
    launches = launches_of(tiny(batch_sizes=[[2]] * 5, **shape))
    pools = [(one.COLUMNS, one.IN_FLIGHT) for one in launches if one.name == "pool"]
    assert pools == [(8, 1), (128, 4), (8, 4)]
    assert [one.COLUMNS for one in launches if one.name == "update_short"] == [8, 128]


@pytest.mark.parametrize(("bags", "tiles", "programs"), [(100, 1, 100), (10**6, 4, 250_000)])
def test_a_program_takes_several_tiles_only_in_a_large_batch(bags, tiles, programs):
    classes = FeatureClasses([Tiling().pooling(128, 20)], Tiling())
    _, (launch,) = classes.plan(np.array([[bags]]), np.array([[0]]))
    assert (launch.tiles, launch.programs) == (tiles, programs)


NARROW = {"dim": 8, "bag_size": 1, "weights_dtype": "fp16", "output_dtype": "bf16"}
SCALED = {"weighted": True, "pooling": "mean", "index_dtype": "int32", "optimizer": "adagrad"}
COMPILED = [(90, {"dim": 128, "bag_size": 20}), (80, NARROW | SCALED)]
# The 128-bit loads that one tile of each kernel's rows takes, at the least.
VECTOR_LOADS = {"pool": 2, "update_short": 4, "sum_chunks": 2, "sum_blocks": 4, "update_long": 16}


def test_kernels_compile_to_one_warp_with_vector_loads_and_no_spills(monkeypatch, tmp_path):
    """`pytest -rP` shows the figures."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.support.triton_variants", json.dumps(COMPILED)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = json.loads(done.stdout)
    for case, kernels in zip(COMPILED, built, strict=True):
        print(case, *kernels, sep="\n")
        assert {one["kernel"] for one in kernels} == {"transpose", "find_runs", *VECTOR_LOADS}
        for one in kernels:
            assert (one["warps"], one["spilled_bytes"]) == (1, 0), one
            assert 0 < one["registers"] <= 128, one
            assert one["loads_by_bits"].get("128", 0) >= VECTOR_LOADS.get(one["kernel"], 0), one
    pool_at_dim_128 = built[0][0]
    assert (pool_at_dim_128["barriers"], pool_at_dim_128["shuffles"]) == (0, 0)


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
