"""A rank's ids are a selection from the model's, under every plan and flag."""

import json
import pickle
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from embbench.commands.explain.table_costs import CountedCall
from embbench.commands.options import MeasureOptions
from embbench.commands.run import select
from embbench.params.reporter import report_params
from embbench.sources import entries
from embbench.sources.load import Loader, load, stored_workload
from embbench.sources.options import WorkloadOptions
from embbench.workload.inputs import typical_inputs
from embbench.workload.model import count_sharding
from tests.support.fake_client import scripted
from tests.support.helpers import load_workloads, numbered_batches

MODEL = {"batch_sizes": [[3, 5], [4, 0], [2, 7]], "rows": [10, 50, 7], "dim": 8, "zipf": 1.2}
MODEL |= {"bag_size": 3, "bag_std": 2, "feature_names": ["user", "item", "hour"]}
JOB = {"batch_sizes": [[[3, 5], [4, 0], [2, 7]], [[1, 1], [9, 9], [0, 2]]]}


def ids_by_feature(calls):
    """For each step and feature, the ids of its first columns, as rows of the whole table."""
    found = {}
    for call in calls:
        for step, batch in numbered_batches(call).items():
            for feature, table in enumerate(call.feature_tables):
                shard = call.shards[table] if call.shards else None
                if not shard or shard.column_range[0] == 0:
                    ids = batch.indices[batch.span_of(feature)] + (
                        shard.row_range[0] if shard else 0
                    )
                    name = call.feature_name(feature).partition("[")[0]
                    found.setdefault((step, name), []).extend(ids.tolist())
    return {key: sorted(ids) for key, ids in found.items() if ids}


@pytest.mark.parametrize("fields", [MODEL, MODEL | JOB], ids=["matrix", "job"])
@pytest.mark.parametrize("plan", ["balanced", "round-robin", "column-wise", "row-wise", "p.json"])
def test_every_plan_times_the_models_own_ids(cli, fields, plan):
    Path("p.json").write_text('["data-parallel", "row-wise", [1, 0]]')
    calls = load(WorkloadOptions((), fields, plan=plan))
    assert ids_by_feature(calls) == ids_by_feature(load_workloads([], fields))
    for call in calls:
        again = numbered_batches(stored_workload(json.loads(json.dumps(call.to_spec())), []))
        for step, batch in numbered_batches(call).items():
            assert np.array_equal(batch.offsets, again[step].offsets)
            assert np.array_equal(batch.indices, again[step].indices)


def test_a_spec_that_cuts_drawn_sizes_is_stored_with_their_draw(cli):
    spec = {"features": 2, "ranks": 3, "batch_size": 9, "batch_std": 4, "served_ranks": [2, 0]}
    Path("call.json").write_text(json.dumps(spec))
    (call,) = load_workloads(["call.json"], {})
    assert stored_workload(call.to_spec(), []).batch_sizes == call.batch_sizes


def test_a_sweep_reads_its_file_once(cli, monkeypatch):
    reads, read_text = [], entries.read_text
    monkeypatch.setattr(entries, "read_text", lambda *a: reads.append(a[0]) or read_text(*a))
    Path("model.json").write_text(json.dumps(MODEL))
    sweeps = ("owner=0-1", "dim=8,16")
    assert len(load(WorkloadOptions(("model.json",), sweeps=sweeps, plan="row-wise"))) == 4
    assert reads == [Path("model.json")]


def test_features_are_selected_by_name(cli):
    Path("model.json").write_text(json.dumps(MODEL))
    (some,) = load_workloads(["model.json"], {"select_features": "hour,user"})
    assert (some.feature_names, some.rows) == (("hour", "user"), (7, 10))
    assert some.batch_sizes == ((2, 7), (3, 5))
    assert cli("params", "model.json", "--select-features=usr").is_refusal("'usr'", "'user'")


def test_a_name_selects_no_feature_whose_name_only_begins_with_it(cli):
    Path("sizes.csv").write_text("feature,rank0\nclicks,4\nclicks.2,6\nclicks.30,8\n")
    (one,) = load_workloads(["sizes.csv"], {"select_features": "clicks"})
    assert one.feature_names == ("clicks",)


def test_a_name_selects_its_column_shards_in_a_stored_call(cli):
    Path("p.json").write_text("[[0, 0], 0, 0]")
    call, _ = load(WorkloadOptions((), MODEL, plan="p.json"))
    Path("call.json").write_text(json.dumps(call.to_spec()))
    (shards,) = load_workloads(["call.json"], {"select_features": "user"})
    assert shards.feature_names == ("user[0:4]", "user[4:8]")
    (shard,) = load_workloads(["call.json"], {"select_features": "user[4:8]"})
    assert shard.feature_names == ("user[4:8]",)


@pytest.mark.parametrize("flags", [{}, {"step": 13}])
@pytest.mark.parametrize("plan", [None, "round-robin", "p.json"])
def test_each_timed_step_of_a_log_has_the_lookups_that_it_logged(cli, plan, flags):
    def lookups(step, rank):
        step = flags.get("step", step)  # whose batches are numbered from 0
        return [100 + 900 * rank, 5000 if step == 13 else 40 + step]

    Path("p.json").write_text('["data-parallel", 0]')
    Path("a.log").write_text(
        "".join(
            f"step={step} rank={rank} stride_per_key=[8, 9] length_per_key={lookups(step, rank)}\n"
            for step in range(20)
            for rank in (0, 1)
        )
    )
    for call in load(WorkloadOptions(("a.log",), flags, plan=plan)):
        Path("call.json").write_text(json.dumps(call.to_spec()))
        batches, (again,) = numbered_batches(call), load_workloads(["call.json"], {})
        assert len(batches) == 3
        for step, batch in batches.items():
            assert batch.lookups_by_cell().tolist() == [
                [lookups(step, rank)[int(name[1:])] for rank in call.served_ranks or (0, 1)]
                for name in map(call.feature_name, range(call.features))
            ]
            assert np.array_equal(numbered_batches(again)[step].indices, batch.indices)


def test_lookups_without_bags_are_refused(cli):
    Path("a.log").write_text("step=7 rank=0 stride_per_key=[8, 0] length_per_key=[8, 32]\n")
    assert cli("params", "a.log").is_refusal("step 7, feature 1, rank 0")


def test_a_log_is_explained_by_the_lookups_of_all_its_steps(cli):
    lines = [
        f"step={n} rank=0 stride_per_key=[8] length_per_key=[{8 + 800 * (n == 2)}]\n"
        for n in range(4)
    ]
    Path("a.log").write_text("".join(lines))
    (call,) = load_workloads(["a.log"], {})
    counted = CountedCall(call, report_params(call, *typical_inputs(call)))
    assert counted.lookups.ravel().tolist() == [8, 8, 808, 8]


def test_a_task_carries_no_sizes_of_the_steps_that_it_does_not_time():
    job = {"batch_sizes": np.arange(1, 60_001).reshape(10_000, 3, 2) % 50 + 1}
    calls = load(WorkloadOptions((), MODEL | job, plan="row-wise"))
    assert max(len(pickle.dumps(task)) for task in select(calls, MeasureOptions())) < 20_000


def test_a_scaled_job_keeps_each_features_share_and_the_skew_over_ranks():
    (larger,) = load_workloads([], MODEL | JOB | {"batch_scale": 2, "ranks": 4})
    assert larger.job.sizes.tolist() == np.tile(2 * np.array(JOB["batch_sizes"]), 2).tolist()


def test_a_scaled_trace_is_filled_with_its_own_bags(cli):
    ids = np.array([1, 2, 3, 8, 9])
    matrix = [[1, 1], [0, 1]]
    np.savez("t.npz", indices=ids, offsets=[0, 2, 3, 5], batch_size_per_feature_per_rank=matrix)
    (batch,) = numbered_batches(*load_workloads(["t.npz"], {"batch_scale": 3})).values()
    assert batch.matrix.tolist() == [[3, 3], [0, 3]]
    assert sorted(np.diff(batch.offsets)) == [1] * 3 + [2] * 6
    assert [batch.indices[batch.span_of(f)][:2].tolist() for f in (0, 1)] == [[1, 2], [8, 9]]


@pytest.mark.parametrize("zipf", [0, 0.8, 1.2])
def test_a_trace_that_is_scaled_beyond_its_ids_keeps_its_skew_and_hot_rows(cli, zipf):
    shape = {"rows": 20_000, "zipf": zipf, "bag_size": 2, "batches": 1, "seed": 5}
    small, large = (
        numbered_batches(*load_workloads([], shape | {"batch_sizes": [bags]}))[0]
        for bags in (1000, 16_000)
    )
    np.savez("t.npz", indices=small.indices, offsets=small.offsets)
    (scaled,) = numbered_batches(*load_workloads(["t.npz"], {"batch_scale": 16})).values()
    found, due = (np.bincount(batch.indices) for batch in (scaled, large))
    assert np.count_nonzero(found) == pytest.approx(np.count_nonzero(due), rel=0.1)
    if zipf:
        assert found[due.argmax()] == pytest.approx(due.max(), rel=0.15)


@pytest.mark.parametrize("dense", [True, False])
def test_a_report_of_dist_remembers_which_module_its_copies_ran_on(cli, monkeypatch, dense):
    Path("p.json").write_text('["data-parallel", "row-wise", 1]')
    flags = {} if dense else {"dense": False}
    model, *plan = Loader(WorkloadOptions((), MODEL | flags, plan="p.json")).planned_model()
    Path("model.json").write_text(json.dumps(model.whole.to_spec()))
    scripted(monkeypatch, lambda call: 10)
    report = cli("run", "model.json", "--backend=torch", "--phase=forward", "--format=json").json
    report["sharding"] = asdict(count_sharding(model, *plan))
    Path("r.json").write_text(json.dumps(report))
    calls = load(WorkloadOptions(("r.json",), plan="r.json"))
    assert [call.dense for call in calls if call.shards[0].is_copy] == [dense] * 2
