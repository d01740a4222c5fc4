"""The exchanges of `dist`, on real gloo ranks."""

import json

import numpy as np
import pytest
import torch

from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.workload.steps import StepSizes
from tests.support.processes import eventually
from tests.support.real_ranks import RANKS, run_rank

REPLICAS = {"one group": [range(4)], "two groups": [(0, 2), (1, 3)]}


@pytest.fixture(scope="module", params=REPLICAS.values(), ids=REPLICAS)
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes = torch.multiprocessing.start_processes(
        run_rank, (folder, request.param), RANKS, join=False, daemon=True, start_method="fork"
    )
    assert eventually(lambda: processes.join(1), 200)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def test_ranks_with_different_calls_stay_in_step(ranks):
    assert len({len(rank["calls"]) for rank in ranks}) > 2
    assert len({(rank["samples"], rank["progress"]) for rank in ranks}) == 1


def test_every_wrong_exchange_is_caught_by_some_rank(ranks):
    assert set.intersection(*(set(rank["missed"]) for rank in ranks)) == set()


def test_a_call_counts_as_often_as_it_is_made(ranks):
    assert ["rare"] in ranks[0]["calls"]
    lookups_us = [
        2 * sum(25 if call == ["rare"] else 100 for call in rank["calls"]) for rank in ranks
    ]
    assert [rank["stages_us"] for rank in ranks] == [
        {"lookup": time_us, "waiting": max(lookups_us) - time_us, "exchange": 0}
        for time_us in lookups_us
    ]


def test_the_row_shards_of_a_rare_call_are_on_the_same_steps(tmp_path):
    """Their exchange would hang otherwise. The second shard is empty, so its steps all tie."""
    sizes = np.zeros((100, 2, 2), int)
    sizes[:, 0], sizes[3::10, 1] = 50, np.random.default_rng(0).integers(1, 9, (10, 2))
    fields = {"batch_sizes": StepSizes.checked(sizes, None, 2 * sizes), "rows": [50, 1]}
    (plan := tmp_path / "plan.json").write_text('[0, "row-wise"]')
    usual, first, second = load(WorkloadOptions((), fields, plan=str(plan)))
    assert first.steps == second.steps and not set(first.steps) & set(usual.steps)
