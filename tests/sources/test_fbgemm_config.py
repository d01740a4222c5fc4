import json
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu.tbe.bench.tbe_data_config_bench_helper import generate_requests
from fbgemm_gpu.tbe.bench.tbe_data_config_loader import TBEDataConfigLoader
from fbgemm_gpu.tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter

from embbench.errors import UserError
from embbench.workload.inputs import timed_batches
from tests.support.helpers import load_workloads, tiny, verified

TYPED = {
    "T": 3,
    "E": 1000.0,
    "D": 8,
    "mixed_dim": False,
    "weighted": True,
    "batch_params": {"B": 32, "sigma_B": 4, "vbe_num_ranks": 3},
    "indices_params": {"heavy_hitters": [], "zipf_q": 0.1, "zipf_s": 1.1},
    "pooling_params": {"L": 5, "sigma_L": 2},
}


def load(path, config, **flags):
    path.write_text(json.dumps(config))
    return load_workloads([str(path)], flags)[0]


def test_what_fbgemms_reporter_writes_replays(tmp_path):
    sizes = [[900, 101], [40, 2000], [500, 500]]
    real = tiny(
        batch_sizes=sizes,
        feature_tables=[0, 0, 1],
        rows=[5000, 300],
        dim=[8, 16],
        bag_size=[0.58, 9, 3],
        zipf=1.2,
    )
    batch = timed_batches(real)[0]
    config = TBEBenchmarkParamsReporter(1, bucket=str(tmp_path)).extract_params(
        torch.tensor([5000, 5000, 300]),
        torch.tensor([8, 8, 16]),
        torch.from_numpy(batch.indices),
        torch.from_numpy(batch.offsets),
        batch_size_per_feature_per_rank=sizes,
        embedding_specs=[(5000, 8), (300, 16)],
        feature_table_map=[0, 0, 1],
    )
    workload = load(tmp_path / "c.json", config.dict())
    assert (workload.batch_sizes, workload.rows, workload.feature_tables) == (
        ((1001,), (2040,), (1000,)),
        (5000, 300),
        (0, 0, 1),
    )
    assert workload.bag_size == pytest.approx([0.58, 9, 3], abs=0.04)
    assert "number of features" in workload.notes[0].text
    replayed = timed_batches(workload)[0]
    hottest = [np.bincount(one.indices[one.span_of(1)]).max() for one in (batch, replayed)]
    assert hottest[1] == pytest.approx(hottest[0], rel=0.1)
    assert verified("fbgemm", workload).samples_us
    assert load(tmp_path / "c.json", config.dict(), ranks="2").batch_sizes[0] == (501, 500)
    older = {key: value for key, value in config.dict().items() if key in TYPED}
    del older["batch_params"]["Bs"], older["pooling_params"]["Ls"]
    with pytest.raises(UserError, match=r"--ranks .* --batch-size 1347"):
        load(tmp_path / "c.json", older)
    assert load(tmp_path / "c.json", older, ranks=2).batch_sizes == ((674, 673),) * 3
    typed = load(tmp_path / "c.json", older, batch_size=1347)
    assert (typed.ranks, typed.batch_size) == (3, (1347,) * 3)
    assert load(tmp_path / "tbe-a-config-estimation-0.json", older).batch_sizes == ((1347,),) * 3


def test_a_typed_config_means_ranks(tmp_path):
    workload = load(tmp_path / "c.json", TYPED)
    assert (workload.ranks, workload.batch_size, workload.weighted) == (3, (32,) * 3, True)
    assert (workload.bag_std, workload.zipf_offset) == ((2,) * 3, (0.1,) * 3)


def test_a_uniform_distribution_lies_between_its_two_numbers(tmp_path):
    config = TYPED | {
        "batch_params": {"B": 8, "sigma_B": 56, "vbe_distribution": "uniform", "vbe_num_ranks": 99},
        "pooling_params": {"L": 1, "sigma_L": 40, "length_distribution": "uniform"},
    }
    with pytest.raises(UserError, match=r"--bag-std 11\.54"):
        load(tmp_path / "c.json", config)
    ours = timed_batches(load(tmp_path / "c.json", config, bag_std=11.54))[0]
    assert (ours.matrix.min(), ours.matrix.max()) == pytest.approx((8, 56), abs=1)
    assert ours.matrix.mean() == pytest.approx(32, rel=0.1)
    lengths, theirs = np.diff(ours.offsets), np.arange(1, 41)
    assert (lengths.mean(), lengths.std()) == pytest.approx((theirs.mean(), theirs.std()), rel=0.03)


def test_what_a_config_cannot_hold_is_said(cli):
    said = cli("params", "--pooling=mean", "--weights-dtype=fp16", "--format=fbgemm").err
    assert "--pooling mean --weights-dtype fp16" in said and "bags one size" in said


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pooling_params": {"L": 5, "sigma_L": 2, "length_distribution": "uniform"}}, "upper"),
        ({"pooling_params": {"L": 5, "length_distribution": "unifrom"}}, "'unifrom'"),
        ({"Es": [1, 2]}, "T is 3"),
        ({"batch_params": {"B": 2, "sigma_b": 1}}, "`sigma_b`"),
        ({"T": None}, "`null` - at `$.T`"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, change, words):
    (tmp_path / "c.json").write_text(json.dumps(TYPED | change))
    assert cli("params", "c.json").is_refusal("c.json", words)


@pytest.mark.parametrize("totals", [None, [32, 32, 32]])
def test_without_a_spread_the_batch_is_fixed(tmp_path, totals):
    workload = load(tmp_path / "c.json", TYPED | {"batch_params": {"B": 32, "Bs": totals}})
    assert (workload.layout, workload.batch_sizes) == ("padded", ((32,),) * 3)


def test_heavy_hitters_leave_as_many_distinct_rows_as_fbgemms_generator(tmp_path):
    hottest, rows, lookups = [0.01] * 20, 500_000, 200_000
    config = {
        "T": 1,
        "E": rows,
        "D": 8,
        "batch_params": {"B": lookups},
        "pooling_params": {"L": 1},
        "indices_params": {"heavy_hitters": hottest, "zipf_q": 1.0, "zipf_s": 1.1},
    }
    ours = timed_batches(load(tmp_path / "c.json", config, batches=1))[0].indices
    generate = torch.ops.fbgemm.tbe_generate_indices_from_distribution
    theirs = generate(torch.tensor(hottest), 1.0, 1.1, rows, lookups)
    assert len(np.unique(ours)) == pytest.approx(len(theirs.unique()), rel=0.03)


@pytest.mark.parametrize(
    "flags",
    [
        ["small"],
        ["small", "--layout=padded", "--weighted", "--index-dtype=int32"],
        ["--batch-sizes=2,1;0,0", "--rows=1,3", "--zipf=2"],
    ],
)
def test_fbgemm_loads_and_generates_what_params_writes(cli, tmp_path, flags):
    (tmp_path / "c.json").write_text(cli("params", *flags, "--format=fbgemm").out)
    config = TBEDataConfigLoader.load_from_file("c.json")
    assert len(generate_requests(config, 2)) == 2
    before, after = (cli("params", *one, "--format=json").json for one in (flags, ["c.json"]))
    for key in ("rows", "dim", "table"):
        assert [one[key] for one in after["per_feature"]] == [
            one[key] for one in before["per_feature"]
        ]
    assert after["indices"] == pytest.approx(before["indices"], rel=0.05)


def test_the_written_skew_gives_fbgemm_the_same_reuse(cli, tmp_path):
    flags = ["--batch-sizes=5000", "--bag-size=20", "--rows=200000", "--zipf=1.15"]
    (feature,) = cli("params", *flags, "--format=json").json["per_feature"]
    assert feature["zipf"] == pytest.approx(1.15, abs=0.01)
    weights = np.arange(1, 200_001) ** -1.15
    assert feature["hottest_share"] == pytest.approx(weights[:20].sum() / weights.sum(), abs=0.01)
    (tmp_path / "c.json").write_text(cli("params", *flags, "--format=fbgemm").out)
    (request,) = generate_requests(TBEDataConfigLoader.load_from_file("c.json"))
    assert len(request.indices.unique()) == pytest.approx(feature["unique_rows"], rel=0.05)


def test_a_weighted_config_has_its_weights_gradient(cli):
    Path("c.json").write_text(cli("params", "small", "--weighted", "--format=fbgemm").out)
    assert load_workloads(["c.json"], {})[0].weight_gradients
    assert not load_workloads(["c.json"], {"weighted": False})[0].weight_gradients


def test_zipf_replaces_the_whole_skew_of_a_config(tmp_path):
    config = TYPED | {"indices_params": {"heavy_hitters": [0.5], "zipf_q": 1, "zipf_s": 1.1}}
    workload = load(tmp_path / "c.json", config, zipf=0, ranks=1)
    assert (workload.zipf, workload.heavy_hitters) == ((0,) * 3, ((),) * 3)
