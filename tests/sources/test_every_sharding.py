"""A capture under one plan gives, under another, the calls that TorchRec makes under that one."""

import itertools

import numpy as np
import pytest
import torch

import embbench
from embbench.sources.load import load, stored_workload
from embbench.sources.options import WorkloadOptions
from embbench.workload.spec import KERNEL_FIELDS
from tests.support.four_ranks import PLANS, RANKS, capture_every_plan
from tests.support.helpers import numbered_batches, verified
from tests.support.processes import eventually


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans")
    ranks = torch.multiprocessing.start_processes(
        capture_every_plan, (path,), nprocs=RANKS, join=False, daemon=True, start_method="fork"
    )
    assert eventually(lambda: ranks.join(1), 200)
    return path


def bags_of(batch, feature):
    """Row shards do not keep the order of a bag's ids, so each bag is sorted."""
    weights = np.ones(len(batch.indices)) if batch.weights is None else batch.weights
    pairs = list(zip(batch.indices.tolist(), weights.tolist(), strict=True))
    return [
        sorted(pairs[start:end]) for start, end in itertools.pairwise(batch.offsets_of(feature))
    ]


def as_the_kernels_see_them(calls):
    seen = {}
    for call in calls:
        shards = [(s.table, s.row_range, s.column_range) for s in call.shards]
        facts = {name: getattr(call, name) for name in KERNEL_FIELDS}
        for step, batch in numbered_batches(call).items():
            for feature, table in enumerate(call.feature_tables):
                sizes = batch.matrix[feature]
                sizes = sizes.tolist() if call.layout == "vbe" else sizes.sum()
                shape = call.rows[table], call.dim[table]
                facts[step, shards[table]] = shape, sizes, bags_of(batch, feature)
        seen[call.part.owner, *sorted(shards)] = facts
    return seen


@pytest.mark.parametrize(("captured", "planned"), list(itertools.product(PLANS, repeat=2)))
def test_a_plan_gives_torchrecs_own_calls(folder, captured, planned):
    real = load(WorkloadOptions((str(folder / planned),)))
    made = load(WorkloadOptions((str(folder / captured),), plan=str(folder / f"{planned}.txt")))
    expected, found = as_the_kernels_see_them(real), as_the_kernels_see_them(made)
    assert found.keys() == expected.keys()
    for call, facts in expected.items():
        assert found[call] == facts, call


def test_the_row_wise_strategy_is_torchrecs(folder):
    made = load(WorkloadOptions((str(folder / "mixed"),), plan="row-wise"))
    real = load(WorkloadOptions((str(folder / "rows"),)))
    assert as_the_kernels_see_them(made) == as_the_kernels_see_them(real)


def test_each_calls_spec_gives_its_batches_again_and_they_verify(folder):
    for call in load(WorkloadOptions((str(folder / "tables"),), plan=str(folder / "mixed.txt"))):
        again = numbered_batches(stored_workload(call.to_spec(), []))
        for step, batch in numbered_batches(call).items():
            for name in ("matrix", "offsets", "indices", "weights"):
                assert np.array_equal(getattr(batch, name), getattr(again[step], name))
        if call.part.owner == 3 and not (call.dense and call.pooling == "none"):
            assert verified("fbgemm", call, ["step"]).samples_us


@pytest.mark.parametrize("plan", PLANS)
def test_repeats_are_those_within_each_ranks_batch_under_any_plan(folder, plan):
    savings = embbench.describe(folder / plan).model.vbe_savings
    found = [(each.feature, each.lookups, each.saved_lookups) for each in savings]
    assert sorted(found) == [("country", 55, 1), ("history", 30, 1)]
