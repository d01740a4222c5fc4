"""Captures of plain FBGEMM modules under other plans. TorchRec's are in test_torchrec.py."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import embbench
from embbench.sources.load import load, stored_workload
from embbench.sources.options import WorkloadOptions
from tests.sources.test_capture_job import Model
from tests.support.fake_client import scripted, serve_in_process
from tests.support.helpers import QUICK, numbered_batches

HEAVY, LIGHT = [[[20, 20], [19, 19]]] * 3, [[[1, 2], [2, 1]]] * 3
STEP = ("--backend=torch", "--phase=step")


@pytest.fixture
def capture(cli, monkeypatch):
    """Captures one rank of a job, with three lookups in a bag. Gives each step's ids."""

    def run(rank, names, matrices, path="job/prod.npz", seed=None, weighted=False, **options):
        module_options = {key: options.pop(key) for key in options.keys() & {"optimizer"}}
        specs = [(100, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)] * len(matrices[0])
        module = SplitTableBatchedEmbeddingBagsCodegen(specs, table_names=names, **module_options)
        torch.manual_seed(rank if seed is None else seed)
        ids = [torch.randint(100, (3 * int(np.sum(matrix)),)) for matrix in matrices]
        with monkeypatch.context() as environment:
            environment.setenv("RANK", str(rank))
            with embbench.capture(module, path, **options):
                for matrix, of_step in zip(matrices, ids, strict=True):
                    offsets = torch.arange(0, len(of_step) + 1, 3)
                    weights = torch.full(of_step.shape, 2.0) if weighted else None
                    module(of_step, offsets, weights, batch_size_per_feature_per_rank=matrix)
        return ids

    return run


@pytest.fixture
def job(capture):
    capture(0, ["big", 'wide "one".v2'], HEAVY)
    capture(1, ["small", "tiny"], LIGHT)


def parts(plan, *folders, **flags):
    return load(WorkloadOptions(folders or ("job",), flags, plan=plan))


def owners(cli, plan):
    found = cli("params", "job", "--plan", plan, "--format=json").json
    return dict(zip(found["table_names"], found["shard_owners"], strict=True))


@pytest.mark.parametrize("shape", ["table", "markdown", "json"])
def test_what_is_printed_can_be_given_back(cli, job, shape):
    printed = cli("params", "job", "--plan=column-wise", "--format", shape).out
    Path("saved.txt").write_text(printed)
    assert owners(cli, "saved.txt") == owners(cli, "column-wise")
    assert sorted(owners(cli, "saved.txt")["big"]) == [0, 1]


@pytest.mark.parametrize("columns", ["120", "30"])
def test_a_long_list_of_shards_survives_its_line_breaks(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    wide = ("params", "--features=2", "--ranks=64", "--batch-size=1", "--dim=256", "--plan")
    Path("plan.txt").write_text(cli(*wide, "column-wise").out.replace("\n", " \n"))
    given_back = cli(*wide, "plan.txt", "--format=json").json["shard_owners"]
    assert given_back == cli(*wide, "column-wise", "--format=json").json["shard_owners"]
    assert list(map(len, given_back)) == [64, 64]


def test_a_printed_plan_says_its_finding_first_and_can_be_edited(cli, job):
    printed = cli("params", "job", "--plan=captured").out
    assert printed.startswith("Plan captured: rank 0 has the heaviest load, 1.86x the mean")
    Path("plan.toml").write_text(printed.replace("big = 0", "big = 1"))
    assert owners(cli, "plan.toml") == owners(cli, "captured") | {"big": [1]}
    Path("plan.toml").write_text(printed.replace("big = 0", "bug = 1"))
    assert cli("params", "job", "--plan=plan.toml").is_refusal("no table 'bug'", "'big'")


def test_dist_needs_neither_a_plan_nor_a_world_size(cli, job):
    result = cli("dist", "job", *STEP, *QUICK, "-o", "r.json")
    assert result.code == 0 and "small, tiny" in result.out, result.err
    stored = embbench.load_report("r.json")
    assert (stored.sharding.plan, stored.sharding.owners) == ("captured", [0, 1, 1, 0])
    assert [rank.lookups for rank in stored.sharding.ranks] == [3 * 78, 3 * 6]
    assert owners(cli, "r.json") == owners(cli, "captured")
    assert cli("dist", "job", "--ranks=4").is_refusal("captured on 2 ranks", "--plan")


def test_a_rank_is_explained_and_its_report_runs_again(cli, job, monkeypatch):
    serve_in_process(monkeypatch)
    flags = ("--plan=round-robin", "--owner=1", *STEP, *QUICK, "--format=json")
    explained = cli("explain", "job", *flags, "-o", "r.json").json
    assert explained["workloads"]["prod"]["spec"]["table_names"] == ["small", 'wide "one".v2']
    assert {case["status"] for case in explained["cases"]} == {"ok"}
    assert cli("params", "r.json").code == 0
    shutil.copy("job/prod.rank0.npz", "job/prod.rank1.npz")
    assert cli("params", "r.json").code == 2


def test_the_planner_refuses_the_costs_of_some_features(cli, job, monkeypatch):
    pytest.importorskip("torchrec")
    scripted(monkeypatch, lambda call: 10)
    cli("run", "job/prod.rank0.npz", "--select-features=0", *STEP, "-o", "some.json")
    cli("run", "job", "--plan=balanced", *STEP, "-o", "planned.json")
    with pytest.raises(embbench.UserError, match="without --select-features"):
        embbench.planner("some.json", None)
    with pytest.raises(embbench.UserError, match="holds no costs"):
        embbench.planner("planned.json", None)


def test_two_plans_are_judged_by_their_slowest_ranks(cli, job, monkeypatch):
    def judged(*sides):
        result = cli("ab", *sides, "job", *STEP, "--format=json", "-o", "pair")
        (case,) = result.json["cases"]
        stored = cli("compare", "pair/base.json", "pair/head.json", "--format=json")
        assert stored.json["cases"] == [case] and case["id"] == "prod.slowest-rank/torch/step"
        return result.code, case["verdict"], round(case["base_us"]), round(case["head_us"])

    script = scripted(monkeypatch, lambda call: np.sum(call.workload.batch_sizes))
    assert judged("set:plan=captured", "set:plan=balanced") == (0, "faster", 78, 43)
    assert max(script.measured.values()) < 40  # it stops once the verdict is clear
    assert judged("set:plan=balanced", "set:seed=1") == (1, "slower", 43, 78)
    Path("one.json").write_text("[1, 1, 1, 1]")
    assert judged("set:plan=one.json", "set:plan=captured") == (0, "faster", 84, 78)


def test_all_ranks_are_timed_on_the_same_steps_and_borrow_ids_that_were_not_kept(capture):
    for rank, spike in ((0, 5), (1, 7)):
        matrices = [[[40 + rank if step == spike else 10, 10]] for step in range(12)]
        capture(rank, [f"table{rank}"], matrices, every=4)

    def timed(**flags):
        calls = parts("round-robin", **flags)
        assert len(calls) == 2
        return {(call.steps, "ids-borrowed" in {n.kind for n in call.notes}) for call in calls}

    assert timed() == {((0, 5), True)}
    assert timed(step=8) == {((8,), False)}
    assert timed(step="worst") == {((7,), True)}
    capture(1, ["table1"], matrices, max_bytes=0)
    with pytest.raises(embbench.UserError, match="max_bytes"):
        parts("balanced")


def test_a_report_of_a_plan_has_the_worst_step_of_its_capture(cli, capture, monkeypatch):
    for rank, spike in ((0, 5), (1, 7)):
        matrices = [[[40 + rank if step == spike else 10, 10]] for step in range(12)]
        capture(rank, [f"table{rank}"], matrices, every=4)
    scripted(monkeypatch, lambda call: 10)
    assert cli("run", "job", "--plan=round-robin", *STEP, "-o", "r.json").code == 0
    assert {call.steps for call in parts(None, "r.json", step="worst")} == {(7,)}


@pytest.mark.parametrize("step", [None, "worst"])
def test_the_figures_of_selected_features_owe_nothing_to_the_others(cli, capture, step):
    for rank in (0, 1):
        small = [[30 + rank if number == 2 else 5, 5] for number in range(6)]
        large = [[900 if number == 4 else 50, 50] for number in range(6)]
        capture(rank, [f"small{rank}", f"large{rank}"], list(zip(small, large, strict=True)))
    assert embbench.describe("job", step=step).model.worst_step == 4
    selected = embbench.describe("job", select_features="f0", step=step).model
    assert selected.worst_step == 2
    assert [load.in_worst_step for load in selected.per_owner] == [3 * 35, 3 * 36]


def test_a_feature_number_means_the_same_features_in_the_calls_and_in_their_model(job):
    model = embbench.describe("job", select_features="0").model
    assert [feature.table_name for feature in model.per_feature] == ["big", "small"]


@pytest.mark.parametrize("wanted", ["f1,f0", "1,0", "f1"])
def test_features_of_a_report_are_selected_with_their_own_ids(cli, capture, monkeypatch, wanted):
    (ids,) = capture(0, ["a", "b"], [[[1, 2], [3, 4]]])
    scripted(monkeypatch, lambda call: 10)
    assert cli("run", "job/prod.rank0.npz", *STEP, "-o", "r.json").code == 0
    (selected,) = parts(None, "r.json", select_features=wanted)
    (batch,) = numbered_batches(selected).values()
    assert (selected.table_names[0], selected.batch_sizes[0]) == ("b", (3, 4))
    assert np.array_equal(batch.indices[batch.span_of(0)], ids[9:])


def test_no_rank_is_the_busiest_by_the_remainders_of_an_even_split(capture):
    for rank in (0, 1):
        capture(rank, [f"t{rank}"], [[[5, 4 + step]] for step in range(0, 60, 4)])
    model = embbench.describe("job", ranks=4).model
    assert (model.busiest_rank, model.worst.rank) == (None, None)


def test_a_row_shard_gets_the_share_of_the_lookups_that_its_ids_have(job):
    """The ids are below 100, and so all in the first of two shards of 100 rows."""
    by_rank = [embbench.describe("job", plan="row-wise", rows=200, owner=n) for n in (0, 1)]
    assert [each.lookups.total for each in by_rank] == [3 * 84, 0]


def test_a_features_lookups_include_a_spike_whose_ids_another_rank_did_not_keep(capture):
    for rank, spike in ((0, 5), (1, 7)):
        capture(rank, [f"t{rank}"], [[[4, 100 if n == spike else 4]] for n in range(12)], every=4)
    for feature in embbench.describe("job").model.per_feature:
        assert (feature.lookups.min, feature.lookups.mean, feature.lookups.max) == (12, 24, 300)


def test_stored_params_of_a_folder_give_its_models_worst_step(cli, job):
    cli("params", "job", "-o", "p.json")
    (worst,) = parts(None, "p.json", step="worst")
    assert worst.batch_sizes == ((20, 20), (19, 19), (1, 2), (2, 1))


def test_a_rank_keeps_its_work_if_its_first_step_has_none(capture):
    ids = capture(0, ["late", "steady"], [[[0, 0], [2, 2]], [[3, 1], [2, 2]]])
    capture(1, ["zero"], [[[1, 1]]] * 2)
    Path("plan.json").write_text('{"late": 0, "steady": 1, "zero": 1}')
    late, _ = parts("plan.json")
    (step, batch), *others = numbered_batches(stored_workload(late.to_spec(), [])).items()
    assert (step, others) == (1, []) and np.array_equal(batch.indices, ids[1][:12])


def test_tables_of_one_name_are_column_shards_only_if_their_ids_agree(cli, capture):
    for rank in (0, 1):
        capture(rank, ["shared"], [[[2, 3]]], seed=0)
    Path("plan.json").write_text('{"shared": 1}')
    (whole,) = parts("plan.json")
    assert (whole.dim, whole.batch_sizes) == ((16,), ((2, 3),))
    capture(1, ["shared"], [[[2, 3]]], seed=1)
    assert cli("dist", "job").is_refusal("table shared, with different ids")
    for rank in (0, 1):
        capture(rank, None, [[[2, 3]]])
    assert owners(cli, "captured") == {"rank0.t0": [0], "rank1.t0": [1]}
    for rank in (0, 1):
        capture(rank, None, [[[2]]])
    assert [(call.dense, call.ranks) for call in parts("captured")] == [(True, 1)] * 2


def test_tables_share_a_call_only_once_flags_make_their_settings_alike(capture):
    capture(0, ["plain"], [[[2, 3]]])
    capture(1, ["scored"], [[[1, 1]]], weighted=True, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    Path("plan.json").write_text("[0, 0]")
    assert [(call.name, call.weighted, call.optimizer) for call in parts("plan.json")] == [
        ("prod.rank0", False, "sgd"),
        ("prod.2.rank0", True, "rowwise-adagrad"),
    ]
    for weighted, weights in ((False, None), (True, [1.0] * 15 + [2.0] * 6)):
        (part,) = parts("plan.json", weighted=weighted, weight_gradients=False, optimizer="sgd")
        np.testing.assert_equal(numbered_batches(part)[0].weights, weights)


def test_hosts_folders_are_one_model_and_a_missing_rank_is_refused(cli, capture):
    ids = [capture(rank, [f"t{rank}"], [[[2, 3]]], f"host{rank}/prod.npz")[0] for rank in (0, 1)]
    Path("plan.json").write_text("[1, 1]")
    (part,) = parts("plan.json", "host0", "host1")
    assert np.array_equal(numbered_batches(part)[0].indices, torch.cat(ids))
    assert cli("dist", "host1").is_refusal("ranks: 0")
    assert cli("dist", "host0").is_refusal("ranks: 1")
    capture(0, ["t0"], [[[2, 3]]], "host1/other.npz")
    assert cli("params", "host1", "--plan=balanced").is_refusal("one workload or model")


def test_a_modules_second_call_in_a_step_stays_a_call_of_its_own(cli):
    model = Model()
    with embbench.capture(model, "job/prod.npz"):
        model(("user", 2), ("item", 3), ("user", 4))
    assert sorted(call.batch_sizes[0] for call in parts("balanced")) == [(2,), (3,), (4,)]


def test_a_capture_without_ids_keeps_its_bags(capture):
    for rank in (0, 1):
        capture(rank, [f"t{rank}"], [[[2 + rank, 3]]], statistics_only=True)
    Path("plan.json").write_text("[0, 0]")
    (batch,) = numbered_batches(*parts("plan.json")).values()
    assert batch.matrix.tolist() == [[2, 3], [3, 3]] and len(set(batch.indices)) > 5


def test_a_printed_plan_keeps_its_uneven_shards_behind_a_launchers_prefix(cli):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import sharding_plan

    tables = EmbeddingBagCollection([EmbeddingBagConfig(50, 12, "t0")], device=torch.device("meta"))
    for placed, shapes in [
        (sharding_plan.row_wise(), [(25, 12, 2)] * 2),
        (sharding_plan.data_parallel(), [(50, 12, 1)] * 2),
        (sharding_plan.column_wise(size_per_rank=[4, 8]), [(50, 4, 2), (50, 8, 2)]),
    ]:
        plan = sharding_plan.construct_module_sharding_plan(
            tables, {"t0": placed}, local_size=2, world_size=2, device_type="cpu"
        )
        Path("plan.txt").write_text(textwrap.indent(str(plan), "[rank0]: "))
        flags = {"batch_sizes": "1,1;", "dim": 12, "rows": 50}
        calls = load(WorkloadOptions((), flags, plan="plan.txt"))
        assert [(*call.rows, *call.dim, call.ranks) for call in calls] == shapes


def torchrecs_plan(ranks, **options):
    """As TorchRec prints a table-wise plan with these ranks, by table name."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import sharding_plan

    configs = [EmbeddingBagConfig(100, 8, name) for name in ranks]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    placed = {name: sharding_plan.table_wise(rank, **options) for name, rank in ranks.items()}
    return str(
        sharding_plan.construct_module_sharding_plan(
            tables, placed, local_size=2, world_size=2, device_type="cpu"
        )
    )


def test_tables_may_have_the_names_of_a_plan_files_keys(cli, capture):
    capture(0, ["owners", "sharding"], HEAVY)
    capture(1, ["shard_owners", "format"], LIGHT)
    ranks = {"owners": 0, "sharding": 0, "shard_owners": 1, "format": 1}
    Path("printed.txt").write_text(cli("params", "job", "--plan=captured").out)
    Path("torchrec.txt").write_text(textwrap.indent(torchrecs_plan(ranks), "  "))
    for plan in ("captured", "printed.txt", "torchrec.txt"):
        assert owners(cli, plan) == {name: [rank] for name, rank in ranks.items()}


def test_a_table_that_a_plan_puts_in_other_memory_is_refused(cli):
    plan = torchrecs_plan({"t0": 1}, device="cpu", compute_kernel="fused_uvm")
    Path("plan.txt").write_text(plan)
    flags = ("params", "--batch-sizes=1,1;", "--dim=8", "--plan=plan.txt")
    assert cli(*flags).is_refusal("t0", "fused_uvm", "--placement device")
    assert cli(*flags, "--placement=uvm", "--format=json").json["shard_owners"] == [[1]]


def test_a_file_that_holds_no_plan_is_called_so(cli, job):
    cli("params", "job", "-o", "sizes.json")
    Path("sizes.txt").write_text(cli("params", "job").out)
    for file in ("sizes.json", "sizes.txt"):
        assert cli("params", "job", "--plan", file).is_refusal("holds no plan")


def test_sequence_tables_are_placed_too(cli, capture, monkeypatch):
    capture(0, ["first"], [[[2, 2]]])
    specs = [(100, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)]
    history = SplitTableBatchedEmbeddingBagsCodegen(
        specs, table_names=["history"], pooling_mode=PoolingMode.NONE
    )
    monkeypatch.setenv("RANK", "1")
    with embbench.capture(torch.nn.ModuleDict({"sequences": history}), "job/prod.npz"):
        history(torch.arange(4), torch.arange(5))
    Path("plan.json").write_text('{"first": 0, "history": 0}')
    assert [(call.part.owner, call.pooling, call.layout) for call in parts("plan.json")] == [
        (0, "sum", "vbe"),
        (0, "none", "padded"),
    ]


def test_a_note_names_the_worst_step_only_if_it_is_the_whole_jobs(cli, capture, monkeypatch):
    for rank, spike in ((0, 5), (1, 7)):
        capture(rank, [f"t{rank}"], [[[40 + rank if n == spike else 10, 10]] for n in range(12)])
    for plan in (None, "captured"):
        (note,) = {call.note_on_steps for call in parts(plan)}
        assert note.text.endswith("--step worst picks step 7.")
