"""The cost model and `embbench.planner`, on kernels whose times follow a known rule."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

import embbench
from embbench.analysis.cost_model import cost_us
from embbench.api.torchrec_costs import balanced
from embbench.commands.explain import command, table_costs
from embbench.report.records import CONTROL
from embbench.worker.messages import Measurement
from embbench.workload.inputs import draw_matrices
from tests.support.fake_client import ScriptedWorker, scripted

QUICK = {"backend": "fbgemm", "processes": 2, "batches": 1}
# By size, the default planner puts a with c and b with d.
TABLES = {"a": (4000, 100), "b": (3000, 1), "c": (2000, 90), "d": (1000, 2)}  # rows, bag size


def true_us(bags, bag_size, dim):
    """A table's forward and backward time."""
    return 5 + 0.5 * bags + 0.01 * bags * bag_size * dim, 0.03 * bags * bag_size * dim


def time_us(call):
    workload = call.workload
    bags = np.median([matrix.sum(axis=1) for matrix in draw_matrices(workload)], axis=0)
    tables = map(true_us, bags, workload.bag_size, workload.feature_dims)
    forward, backward = np.sum(list(tables), axis=0) + 300  # a call's fixed cost
    return {"forward": forward, "backward": backward, "step": forward + backward}[call.phase]


def explained(monkeypatch, time_us=time_us, **keywords):
    scripted(monkeypatch, time_us)
    monkeypatch.setattr(command, "compare_deduplication", lambda *_, **__: [])
    # However long the run took, the same calls are measured.
    monkeypatch.setattr(table_costs, "_MOST_CALLS", 20)
    monkeypatch.setattr(table_costs, "FEWEST_CALLS", 20)
    return embbench.explain(**QUICK | keywords)


def four_tables(monkeypatch, time_us=time_us, **keywords):
    rows, bag_sizes = zip(*TABLES.values(), strict=True)
    fields = {"table_names": list(TABLES), "rows": rows, "bag_size": bag_sizes, "dim": 16}
    return explained(monkeypatch, time_us, batch_sizes=[[32, 32]] * 4, **fields | keywords)


@pytest.fixture(scope="module")
def report():
    with pytest.MonkeyPatch.context() as monkeypatch:
        return four_tables(monkeypatch)


def placed(planner, tables=TABLES):
    configs = [
        EmbeddingBagConfig(rows, 16, n, feature_names=[n]) for n, (rows, _) in tables.items()
    ]
    model = torch.nn.ModuleDict({"sparse": EmbeddingBagCollection(configs, device="meta")})
    return planner.plan(model, [EmbeddingBagCollectionSharder()]).plan["sparse"]


def table_wise(**more):
    return {name: ParameterConstraints(["table_wise"], **more) for name in TABLES}


def test_every_table_and_shard_has_a_cost_among_2000(monkeypatch, cli):
    rng = np.random.default_rng(0)
    bags, bag_sizes = rng.integers(1, 40, 2000), rng.integers(1, 20, 2000)
    dims = rng.choice([8, 16, 64], 2000)
    fields = {"batch_sizes": bags.tolist(), "bag_size": bag_sizes.tolist(), "dim": dims.tolist()}
    explanation = explained(monkeypatch, **fields, rows=500, output="r.json").explanation
    (model,) = explanation.cost_models
    assert len(explanation.tables) == 2000 and model.error < 0.02
    assert max(call.tables for call in model.calls) == 2000
    errors = []
    for table in explanation.tables:
        number = int(table.table[1:])
        for columns in (table.dim, table.dim // 2):
            passes = (model.forward_us, model.backward_us)
            modelled = sum(cost_us(prices, table.work, columns) for prices in passes)
            errors.append(modelled / sum(true_us(bags[number], bag_sizes[number], columns)) - 1)
    assert np.quantile(np.abs(errors), 0.95) < 0.1
    shown = cli("show", "r.json")
    assert len(shown.out.splitlines()) <= 45 and f"{model.error:.1%}" in shown.said


def test_a_tables_cost_is_of_all_steps_and_leaves_out_the_calls_own(monkeypatch):
    steps = [[[100], [10]]] * 19 + [[[100], [4010]]]  # the spike is none of the timed steps
    found = explained(monkeypatch, batch_sizes=steps, bag_size=8, dim=16, rows=99, batches=None)
    costs = {table.table: table.median_us for table in found.explanation.tables}
    expected = {"t1": sum(true_us(210, 8, 16)), "t0": sum(true_us(100, 8, 16))}
    assert costs == pytest.approx(expected, rel=0.1) and list(costs) == ["t1", "t0"]


def test_tables_whose_cost_is_lost_in_the_noise_are_not_free(monkeypatch):
    def mostly_fixed(call):  # the run's own call has the most work, and happens to be the fastest
        return (190 if call.workload.name == "custom" else 240) * (1 + (call.phase == "step"))

    found = four_tables(monkeypatch, mostly_fixed)
    tables = found.explanation.tables
    assert all(table.forward_us > 0 and table.backward_us > 0 for table in tables)
    assert [table.table for table in tables][:2] == ["a", "c"]
    assert sum(table.median_us for table in tables) < 0.05 * 480
    plan = placed(embbench.planner(found, Topology(2, "cpu"), constraints=table_wise()))
    assert plan["a"].ranks != plan["c"].ranks


def test_the_dense_modules_fixed_cost_is_not_taken_for_work(monkeypatch, tmp_path):
    def cheap_when_dense(call):
        return time_us(call) - 280 * call.workload.dense * (1 + (call.phase == "step"))

    shardings = dict(zip(TABLES, ["table_wise", "data_parallel"] * 2, strict=True))
    constraints = {name: ParameterConstraints([kind]) for name, kind in shardings.items()}
    plan = placed(EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints))
    (tmp_path / "plan.txt").write_text(str(ShardingPlan({"sparse": plan})))
    found = four_tables(monkeypatch, cheap_when_dense, plan=tmp_path / "plan.txt", layout="padded")
    costs = {table.table: table.median_us for table in found.explanation.tables}
    expected = {name: sum(true_us(64, bag_size, 16)) for name, (_, bag_size) in TABLES.items()}
    assert costs == pytest.approx(expected, rel=0.1, abs=50)


def test_a_control_that_reads_faster_after_the_run_raises_no_cost(monkeypatch, report):
    def measurement(worker, time_us):
        control_us = 90 if worker.task.workload.name == "custom" else 50
        return Measurement([time_us] * 3, {CONTROL: control_us}, None)

    monkeypatch.setattr(ScriptedWorker, "_measurement", measurement)
    assert four_tables(monkeypatch).explanation.tables[0].median_us == pytest.approx(
        report.explanation.tables[0].median_us
    )


def test_the_shards_of_a_plan_count_as_their_table(monkeypatch, report):
    whole = {table.table: table.median_us for table in report.explanation.tables}
    for owner, owners in ((None, [0, 1]), (1, [1])):
        tables = four_tables(monkeypatch, plan="column-wise", owner=owner).explanation.tables
        assert {own.table: own.median_us for own in tables} == pytest.approx(whole, rel=0.25)
        assert (tables[0].lookups, tables[0].dim, tables[0].owners) == (6400, 16, owners)


def test_the_planner_parts_the_costly_tables(report, tmp_path):
    report.save(tmp_path / "r.json")
    topology = Topology(2, "cpu")
    default = placed(EmbeddingShardingPlanner(topology, constraints=table_wise()))
    assert default["a"].ranks == default["c"].ranks
    for given in (report, tmp_path / "r.json", str(tmp_path / "r.json")):
        planner = embbench.planner(given, topology, constraints=table_wise())
        plan = placed(planner)
        assert type(planner) is EmbeddingShardingPlanner and plan["a"].ranks != plan["c"].ranks
    (shard,) = next(option.shards for option in planner._best_plan if option.name == "a")
    milliseconds = [shard.perf.fwd_compute, shard.perf.bwd_compute]
    assert milliseconds == pytest.approx(np.array(true_us(64, 100, 16)) / 1000, rel=0.1)


def test_forward_and_backward_are_each_balanced(monkeypatch):
    # Tables a and b cost most in forward, and c and d in backward. Their sums pair a with b.
    shapes = {"a": (5200, 1), "b": (2900, 1), "c": (57, 100), "d": (88, 100)}
    found = explained(
        monkeypatch,
        table_names=list(shapes),
        batch_sizes=[[bags] for bags, _ in shapes.values()],
        bag_size=[bag_size for _, bag_size in shapes.values()],
        rows=[rows for rows, _ in TABLES.values()],
        dim=16,
    )
    topology = Topology(2, "cpu")
    plan = placed(embbench.planner(found, topology, constraints=table_wise()))
    assert plan["a"].ranks != plan["b"].ranks and plan["c"].ranks != plan["d"].ranks


def test_balancing_keeps_to_the_memory_and_never_lengthens_the_step():
    rng, shortened = np.random.default_rng(0), 0
    for _ in range(50):
        costs, sizes, ranks = (
            rng.random((12, 2)) ** 3,
            rng.random((12, 1)),
            rng.integers(3, size=12),
        )

        def by_rank(values, ranks):
            return np.stack([values[ranks == rank].sum(axis=0) for rank in range(3)])

        room = by_rank(sizes, ranks) + 0.3
        new = balanced(ranks, costs, sizes, np.arange(9), room)
        assert (new[9:] == ranks[9:]).all() and (by_rank(sizes, new) <= room).all()
        before, after = (by_rank(costs, each).max(axis=0).sum() for each in (ranks, new))
        assert after <= before
        shortened += after < before
    assert shortened > 40


def test_a_further_kind_of_sharding_costs_a_call(report):
    planner = embbench.planner(report, Topology(2, "cpu"), constraints=table_wise())
    placed(planner)
    plan, rate = planner._best_plan, planner._perf_model.rate
    for option in plan:
        option.shards[0].rank = 0
    with_one_kind = rate(plan)
    plan[0].sharding_type = "column_wise"
    assert rate(plan) - with_one_kind == pytest.approx(0.6, rel=0.2)


def test_constraints_and_memory_are_torchrecs(report):
    constraints = table_wise() | {"a": ParameterConstraints(["column_wise"], min_partition=8)}
    plan = placed(embbench.planner(report, Topology(2, "cpu"), constraints=constraints))
    assert len(plan["a"].ranks) == 2
    with pytest.raises(PlannerError, match="storage"):
        placed(
            embbench.planner(report, Topology(2, "cpu", ddr_cap=200_000), constraints=constraints)
        )
    # Left free, it picks no data-parallel copy, which cannot take VBE on a CPU.
    plan = placed(embbench.planner(report, Topology(2, "cpu")))
    assert "data_parallel" not in {table.sharding_type for table in plan.values()}


def test_a_kernel_that_was_not_measured_costs_more(report):
    on_gpu = replace(report, environment=replace(report.environment, device="cuda:0"))
    constraints = table_wise(compute_kernels=["fused_uvm", "fused"])
    planner = embbench.planner(on_gpu, Topology(2, "cuda"), constraints=constraints)
    assert {table.compute_kernel for table in placed(planner).values()} == {"fused"}
    options = planner._enumerator.last_stored_search_space
    costs = {
        own.compute_kernel: own.shards[0].perf.fwd_compute for own in options if own.name == "a"
    }
    assert costs["fused_uvm"] > 10 * costs["fused"]


def test_what_the_planner_refuses(report, monkeypatch):
    cpu = Topology(2, "cpu")
    with pytest.raises(embbench.UserError, match="measured on cpu"):
        embbench.planner(report, Topology(2, "cuda"))
    with pytest.raises(embbench.UserError, match="no cost for table extra"):
        placed(embbench.planner(report, cpu), TABLES | {"extra": (10, 1)})
    with pytest.raises(embbench.UserError, match="has costs on fbgemm;"):
        embbench.planner(report, cpu, backend="torch")
    with pytest.raises(embbench.UserError, match="holds no costs"):
        embbench.planner(replace(report, explanation=None), cpu)
    with pytest.raises(embbench.UserError, match="no backward cost"):
        placed(embbench.planner(four_tables(monkeypatch, phase="forward"), cpu))


def test_a_table_does_not_borrow_the_cost_of_its_namesake(report):
    tables = [EmbeddingBagConfig(100, 16, "a")]
    modules = {name: EmbeddingBagCollection(tables, device="meta") for name in ("old", "new")}
    planner = embbench.planner(report, Topology(2, "cpu"))
    with pytest.raises(embbench.UserError, match="no cost for table a of"):
        planner.plan(torch.nn.ModuleDict(modules), [EmbeddingBagCollectionSharder()])


def test_a_model_that_is_far_off_gives_no_finding_and_no_plan(monkeypatch):
    def erratic(call):
        return time_us(call) * random.Random(call.workload.name).lognormvariate(0, 1)

    found = four_tables(monkeypatch, erratic)
    assert "cannot be trusted" in found.explanation.findings[0]
    with pytest.raises(embbench.UserError, match="is off by"):
        embbench.planner(found, Topology(2, "cpu"))
