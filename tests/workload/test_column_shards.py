from pathlib import Path

import numpy as np
import torch

import embbench
from embbench.sources.load import load, stored_workload
from embbench.sources.options import WorkloadOptions
from embbench.workload.inputs import timed_batches

SHAPE = ("--batch-sizes", "2,1;1,3", "--rows", "50", "--dim", "16,8", "--bag-size", "3")


def test_every_shard_takes_all_lookups_and_its_share_of_the_columns(cli):
    Path("plan.json").write_text("[[0, 1, 1, 1], 0]")
    found = cli("params", *SHAPE, "--plan=plan.json", "--format=json").json
    assert (found["owners"], found["shard_owners"]) == ([0, 0], [[0, 1, 1, 1], [0]])
    columns = ("tables", "lookups", "table_bytes", "sent_bytes")
    assert [[rank[name] for name in columns] for rank in found["ranks"]] == [
        [[0, 1], 9 + 12, 50 * (4 + 8) * 4, (1 * 4 + 3 * 8) * 4],
        [[0], 3 * 9, 50 * 12 * 4, 2 * 12 * 4],
    ]


def test_the_built_in_plan_and_uneven_shards(cli):
    found = cli("params", *SHAPE, "--plan=column-wise", "--format=json").json
    assert [sorted(ranks) for ranks in found["shard_owners"]] == [[0, 1], [0, 1]]
    Path("plan.json").write_text("[[0, 1, 1], 0]")
    assert cli("params", *SHAPE, "--plan=plan.json").is_refusal("16 columns", "3 shards")


def test_an_owner_replays_a_traces_own_ids_in_each_shard(cli):
    torch.save((torch.arange(7), torch.arange(8), None, [[2, 1], [1, 3]]), "t.pt")
    Path("plan.json").write_text("[0, [1, 1]]")
    (part,) = load(WorkloadOptions(("t.pt",), {"owner": 1}, plan="plan.json"))
    assert part.dim == (32, 32)
    for workload in (part, stored_workload(part.to_spec(), [])):
        assert np.array_equal(timed_batches(workload)[0].indices, [3, 4, 5, 6] * 2)
    assert embbench.describe("t.pt", plan="plan.json", owner=0).indices == 3


def test_an_owner_needs_a_plan_and_a_table(cli):
    assert cli("params", *SHAPE, "--owner=0").is_refusal("--plan")
    Path("plan.json").write_text("[0, 0]")
    assert cli("params", *SHAPE, "--plan=plan.json", "--owner=1").is_refusal("owns no table")
