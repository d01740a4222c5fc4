import json

import numpy as np
import pytest
import torch
from fbgemm_gpu.tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter

from embbench.workload.batches import draw_batches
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
    batch = draw_batches(real)[0]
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
    assert "number of features" in workload.notes[0]
    replayed = draw_batches(workload)[0]
    hottest = [np.bincount(one.indices[one.span_of(1)]).max() for one in (batch, replayed)]
    assert hottest[1] == pytest.approx(hottest[0], rel=0.1)
    assert verified("fbgemm", workload).samples_us
    assert load(tmp_path / "c.json", config.dict(), ranks="2").batch_sizes[0] == (501, 500)
    older = {key: value for key, value in config.dict().items() if key in TYPED}
    del older["batch_params"]["Bs"], older["pooling_params"]["Ls"]
    assert load(tmp_path / "c.json", older).batch_sizes == ((1347,),) * 3


def test_a_typed_config_means_ranks(tmp_path):
    workload = load(tmp_path / "c.json", TYPED)
    assert (workload.ranks, workload.batch_size, workload.weighted) == (3, (32,) * 3, True)
    assert (workload.bag_std, workload.zipf_offset) == ((2,) * 3, (0.1,) * 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"Es": [1, 2]}, "T is 3"),
        ({"batch_params": {"B": 2, "sigma_b": 1}}, "'sigma_B'"),
        ({"T": None}, "T: None"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, change, words):
    (tmp_path / "c.json").write_text(json.dumps(TYPED | change))
    assert cli("params", "c.json").is_refusal("c.json", words)
