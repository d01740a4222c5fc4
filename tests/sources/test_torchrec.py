import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import embbench
from embbench.commands.explain import command
from embbench.sources.load import load, stored_workload
from embbench.sources.options import WorkloadOptions
from tests.support.fake_client import scripted, serve_in_process
from tests.support.helpers import QUICK, load_workloads, numbered_batches
from tests.support.processes import eventually
from tests.support.sharded_model import BAG_SIZES, batch_at, sizes_at, train


def check_the_whole_model(cli):
    """Tables of every sharding, with validation between the steps."""
    model = cli("params", "mixed", "--format=json", "-o", "mixed.json").json["model"]
    assert (model["steps"], model["worst_step"], model["ranks"], model["tables"]) == (6, 3, 2, 3)
    assert sorted(feature["name"] for feature in model["per_feature"]) == sorted(BAG_SIZES)
    matrix = model["batch_size_per_feature_per_rank"]
    for feature, row in zip(model["per_feature"], matrix, strict=True):
        name = feature["name"]
        sizes = np.array([[sizes_at(step, rank)[name] for rank in (0, 1)] for step in range(6)])
        assert row == sizes[model["typical_step"]].tolist()
        assert feature["batch_size"]["mean"] == pytest.approx(sizes.mean())
        assert feature["bag_size"]["mean"] == pytest.approx(BAG_SIZES[name], rel=0.1)
        assert (feature["rows"], feature["dim"]) == (500, 16)
    worst = load_workloads(["mixed"], {"step": "worst"})
    assert {workload.steps for workload in worst} == {(3,)} and len(worst) >= 3
    assert {workload.notes for workload in worst} == {()}
    assert cli("show", "mixed.json", "--format=json").json["model"] == model

    # Both ranks have the same batches, but only rank 1 holds item_table.
    equal = embbench.describe("captures").model
    shared, item = 2 * (3 * 1 + 4 * 30), 2 * 24 * 2
    assert equal.busiest_rank is None
    assert [load.in_typical_step for load in equal.per_owner] == [shared, shared + item]
    # Rank 0 holds every table. The spike is in rank 1's batch, and lands on rank 0.
    lookups = sum(bags * BAG_SIZES[name] for r in (0, 1) for name, bags in sizes_at(3, r).items())
    (load,) = embbench.describe("tables").model.per_owner
    assert (load.rank, load.in_worst_step) == (0, lookups)

    fixed = cli("params", "fixed", "--format=json").json["model"]
    assert fixed["batch_size_per_feature_per_rank"] == [[24, 24]] * 3
    assert {feature["name"]: feature["indices"] for feature in fixed["per_feature"]} == {
        name: 48 * bag_size for name, bag_size in BAG_SIZES.items()
    }

    # Without VBE, nothing says that the spike was in rank 1's batch.
    spike = cli("params", "spike", "--format=json").json["model"]
    assert (spike["worst_step"], spike["worst"]["rank"]) == (1, None)
    assert (spike["worst"]["feature"], spike["busiest_rank"]) == ("history", None)

    cli("params", "captures", "-o", "other-plan.json")
    changes = cli("compare", "other-plan.json", "mixed.json", "--format=json").json["features"]
    verdicts = {change["name"]: change["verdict"] for change in changes}
    assert verdicts == {"user": "shrank", "history": "grew", "item": "shrank"}


def check_every_id_survives_a_new_plan():
    """Against what the ranks fed to TorchRec, before its exchange."""
    fed = {step: [batch_at(step, rank).to_dict() for rank in (0, 1)] for step in range(6)}
    for folder in ("tables", "columns"):
        for plan in ("captured", "round-robin", "column-wise"):
            columns = dict.fromkeys(BAG_SIZES, 0)
            for part in load(WorkloadOptions((folder,), plan=plan)):
                batches = numbered_batches(stored_workload(part.to_spec(), []))
                assert list(batches) == list(fed) and set(part.rows) == {500}
                for feature, shard in enumerate(part.feature_names):
                    name = shard.partition("[")[0]
                    columns[name] += part.feature_dims[feature]
                    for step, batch in batches.items():
                        ids = torch.cat([rank[name].values() for rank in fed[step]])
                        lengths = [rank[name].lengths() for rank in fed[step]]
                        assert batch.matrix[feature].tolist() == list(map(len, lengths))
                        assert np.array_equal(
                            np.diff(batch.offsets_of(feature)), torch.cat(lengths)
                        )
                        assert np.array_equal(batch.indices[batch.span_of(feature)], ids)
            assert columns == dict.fromkeys(BAG_SIZES, 16)
    # Rank 1 holds three of this feature's column shards, in one call.
    selected = load_workloads(["columns"], {"select_features": "history"})
    assert sorted(call.features for call in selected) == [1, 3]


def check_plans_are_known_by_table_name(cli):
    def owners(folder, plan):
        found = cli("params", folder, "--plan", plan, "--format=json").json
        return dict(zip(found["table_names"], found["shard_owners"], strict=True))

    by_columns = {"user_table": [1, 0], "history_table": [1, 1, 0, 1], "item_table": [0]}
    assert owners("columns", "captured") == owners("tables", "columns-0.txt") == by_columns
    assert owners("replanned", "captured") == by_columns
    # Rank 1 had no table, and so wrote no file.
    assert owners("tables", "captured") == {name: [0] for name in by_columns}
    assert {call.notes for call in load_workloads(["tables"], {})} == {()}
    assert owners("mixed", "captured")["history_table"] == [0, 1]
    shutil.copytree(
        "mixed", "validation", ignore=lambda _, names: [n for n in names if ".eval." not in n]
    )
    calls = load(WorkloadOptions(("validation",), plan="round-robin"))
    assert {call.phases for call in calls} == {("forward",)}
    next(Path("fixed").glob("*_lookups.1.*rank1.npz")).unlink()
    assert cli("params", "fixed", "--plan=balanced").is_refusal("Rank 1", "lacks")


def check_each_table_is_costed_whole(monkeypatch):
    """Column shards, row shards and copies, with validation between the steps."""
    scripted(monkeypatch, lambda call: 100)
    monkeypatch.setattr(command, "compare_deduplication", lambda *_, **__: [])
    steps = [sizes_at(step, rank) for step in range(6) for rank in (0, 1)]
    bags = {name: sum(sizes[name] for sizes in steps) / 6 for name in BAG_SIZES}
    jobs = [("mixed", None, bags), ("columns", None, bags), ("columns", "round-robin", bags)]
    for folder, plan, bags in [*jobs, ("fixed", None, dict.fromkeys(BAG_SIZES, 48))]:
        report = embbench.explain(folder, plan=plan, backend="fbgemm", processes=1)
        tables = {table.table: table for table in report.explanation.tables}
        assert len(tables) == len(report.explanation.tables) == 3
        for name, bag_size in BAG_SIZES.items():
            table = tables[f"{name}_table"]
            assert table.dim == 16 and table.backward_us and not table.is_partial
            expected = bags[name], bags[name] * bag_size
            assert (table.work.bags, table.work.lookups) == pytest.approx(expected, rel=0.001)
    one_rank = embbench.explain("mixed", owner=0, backend="fbgemm", processes=1)
    assert "Only some shards of history_table" in str(one_rank.warnings)


def test_a_sharded_model_from_its_capture_to_its_answers(cli, tmp_path, monkeypatch):
    # Forked, so that they need not import TorchRec again.
    ranks = torch.multiprocessing.start_processes(
        train, (tmp_path,), nprocs=2, join=False, daemon=True, start_method="fork"
    )
    assert eventually(lambda: ranks.join(1), 200)
    check_the_whole_model(cli)
    check_every_id_survives_a_new_plan()
    with monkeypatch.context() as patch:
        check_each_table_is_costed_whole(patch)
    check_plans_are_known_by_table_name(cli)

    workloads = load_workloads(["captures"], {})
    assert all(len(one.name) < 25 for one in workloads)
    held = {
        (one.part.owner, *one.table_names, *one.feature_names, *one.rows, *one.dim)
        for one in workloads
    }
    assert held == {
        *(
            (rank, "user_table", "history_table", "user", "history", 500, 500, 8, 8)
            for rank in (0, 1)
        ),
        (1, "item_table", "item", 500, 16),
    }

    serve_in_process(monkeypatch)
    found = cli(
        "explain", "captures", "--owner=1", "--backend=fbgemm", *QUICK, "--format=json"
    ).json
    explanation = found["explanation"]
    assert {one["table"] for one in explanation["tables"]} == {
        "user_table",
        "history_table",
        "item_table",
    }
    duplications = {one["duplication"] for one in explanation["deduplication"]}
    assert duplications == {24 * (1 + 30) / (3 * 1 + 4 * 30)}
    assert all(one["is_captured"] for one in explanation["deduplication"])

    scripted(monkeypatch, lambda call: 100 + call.process)
    cli("run", "captures", "--backend=torch", "--phase=step", "-o", "r.json")
    (model,) = cli("show", "r.json", "--format=json").json["models"]
    assert [(rank["calls"], rank["median_us"]) for rank in model["ranks"]] == [(1, 102), (2, 204)]
    assert model["slowest_rank"] == 1
    two_calls = [f"--case={workload.name}/*" for workload in (workloads[0], workloads[-1])]
    for cases, totals in ((two_calls, [102, None]), (["--case=*.rank1/*"], [204])):
        (model,) = cli("show", "r.json", *cases, "--format=json").json["models"]
        assert [rank["median_us"] for rank in model["ranks"]] == totals
        assert model["slowest_rank"] is None

    for file in Path("captures").glob("*.rank0.npz"):
        shutil.move(file, tmp_path)
    assert "nothing of 1 of the job's 2 ranks: 0" in cli("params", "captures").err
    assert cli("dist", "captures").is_refusal("2 ranks: 0")
    assert cli("params", "captures", "--owner=0").is_refusal("no call of rank 0")


@pytest.mark.parametrize("is_used", [False, True])
def test_a_saved_keyed_jagged_tensor_used_or_not_and_an_empty_one(cli, is_used):
    from torchrec import KeyedJaggedTensor

    batch = KeyedJaggedTensor(["a", "b"], torch.arange(6), lengths=torch.tensor([1, 2, 0, 3]))
    if is_used:
        batch.to_dict()
    torch.save([KeyedJaggedTensor.empty(), batch, KeyedJaggedTensor.empty()], "k.pt")
    params = cli("params", "k.pt", "--format=json").json
    assert [(one["name"], one["indices"]) for one in params["per_feature"]] == [("a", 3), ("b", 3)]
