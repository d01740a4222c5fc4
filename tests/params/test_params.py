import numpy as np
import pytest
import torch

import embbench
from embbench.workload.inputs import timed_batches
from tests.support.helpers import workload


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_mean_and_sample_std(convert):
    stats = embbench.batch_size_stats(convert([[1, 2], [3, 4]]))
    assert (stats.overall.mean, round(stats.overall.std, 4), stats.overall.total) == (
        2.5,
        1.2910,
        10,
    )
    assert [feature.mean for feature in stats.per_feature] == [1.5, 3.5]
    assert [rank.total for rank in stats.per_rank] == [4, 6]
    assert (stats.padding_waste, stats.rank_imbalance) == (4 / 14, 1.2)


def test_one_value_has_no_spread():
    stats = embbench.batch_size_stats([[1]])
    assert (stats.overall.std, stats.per_feature[0].std, stats.per_rank[0].std) == (0, 0, 0)


def test_sizes_above_float32_stay_exact():
    overall = embbench.batch_size_stats([[16777217, 16777219], [16777221, 16777223]]).overall
    assert (overall.mean, round(overall.std, 3), overall.min) == (16777220, 2.582, 16777217)


def test_the_api_refuses_a_bad_matrix():
    with pytest.raises(embbench.UserError, match="ragged"):
        embbench.batch_size_stats([[1, 2], [3]])


def test_params_describe_the_batch_that_is_run(cli):
    fields = {
        "batch_sizes": "30,0;0,0;7,9",
        "bag_size": "2.5,1,9",
        "bag_std": "2",
        "zipf": "1.1",
        "rows": "300",
    }
    params = cli(
        "params", *(f"--{k.replace('_', '-')}={v}" for k, v in fields.items()), "--format", "json"
    ).json
    batch = timed_batches(workload(**fields))[0]
    lengths = np.diff(batch.offsets)
    assert params["bag_size"]["mean"] == pytest.approx(lengths.mean())
    assert params["bag_size"]["std"] == pytest.approx(lengths.std(ddof=1))
    assert (params["bag_size"]["min"], params["indices"]) == (lengths.min(), len(batch.indices))
    unique = [len(set(batch.indices[batch.span_of(feature)])) for feature in range(3)]
    assert [feature["unique_rows"] for feature in params["per_feature"]] == unique


def test_params_need_no_room_for_tables(cli):
    assert (
        cli("params", "--batch-sizes", "4", "--rows", 10**12, "--format", "json").json[
            "table_bytes"
        ]
        == 256 * 10**12
    )
