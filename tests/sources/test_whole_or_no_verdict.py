"""A capture keeps all of its job, or its reader says what is missing and gives no verdict."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import embbench
from embbench.notes import INCOMPLETE_KINDS
from embbench.sources.load import load, stored_workload
from embbench.sources.options import WorkloadOptions
from tests.support.helpers import load_workloads, numbered_batches, verified

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder


def kinds(workload):
    return [note.kind for note in workload.notes]


def tables(name=None, **options):
    spec = (100, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)
    return SplitTableBatchedEmbeddingBagsCodegen([spec], table_names=name and [name], **options)


def call(module, sizes, is_vbe=True, is_weighted=False, **options):
    bags = sum(sizes)
    ids, weights = torch.randint(100, (bags,)), torch.ones(bags) if is_weighted else None
    matrix = [sizes] if is_vbe else None
    module(ids, torch.arange(bags + 1), weights, batch_size_per_feature_per_rank=matrix, **options)
    return ids.tolist()


class Model(torch.nn.ModuleDict):
    def forward(self, step):
        step(self)


def capture_two_ranks(monkeypatch, step, steps=(3, 3)):
    """Each rank has the modules a and b, and validates once."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, count in enumerate(steps):
        monkeypatch.setenv("RANK", str(rank))
        model = Model({name: tables(f"{name}{rank}") for name in "ab"})
        with embbench.capture(model, "job/p"):
            with torch.no_grad():
                model(step)
            for _ in range(count):
                model(step)


def usual_step(model):
    for name in "aab":
        call(model[name], [2])


def step_with_a_frozen_module(model):
    call(model["a"], [2])
    with torch.no_grad():
        call(model["b"], [2])


def step_with_a_call_without_gradients(model):
    usual_step(model)
    with torch.no_grad():
        call(model["b"], [2])


def step_with_a_module_for_validation(model):
    for name in "a" if torch.is_grad_enabled() else "ab":
        call(model[name], [2])


@pytest.mark.parametrize(
    ("step", "lost", "kind", "named"),
    [
        (usual_step, "*.rank1.npz", "missing-ranks", "ranks: 1"),
        (usual_step, "p.b.*rank0.npz", "missing-modules", "Rank 0 of p lacks the calls of b."),
        (usual_step, "p.b.rank1.npz", "missing-modules", "Rank 1 of p lacks the calls of b."),
        (usual_step, "p.a.call2.rank0.npz", "missing-modules", "calls of a.call2."),
        (step_with_a_frozen_module, "nothing", "missing-modules", "calls of b."),
        (step_with_a_call_without_gradients, "nothing", "missing-modules", "calls of b.eval."),
    ],
)
def test_what_is_missing_is_named_and_there_is_no_verdict(
    cli, monkeypatch, step, lost, kind, named
):
    capture_two_ranks(monkeypatch, step, steps=(9, 9))
    for file in Path("job").glob(lost):
        file.unlink()
    for workload in load_workloads(["job"], {}):
        assert set(kinds(workload)) == {kind} <= INCOMPLETE_KINDS
        assert named in workload.notes[0].text and workload.note_on_steps.text.endswith("one.")
    for verdict in ("--step=worst", "--plan=balanced", "--plan=captured"):
        assert cli("params", "job", verdict).is_refusal("whole model", named)


@pytest.mark.parametrize("step", [usual_step, step_with_a_module_for_validation])
def test_a_whole_capture_needs_no_validation_files(monkeypatch, step):
    capture_two_ranks(monkeypatch, step)
    for file in Path("job").glob("*.eval.*"):
        file.unlink()
    workloads = load_workloads(["job"], {"step": "worst"})
    assert {(workload.notes, workload.part.ranks) for workload in workloads} == {((), 2)}
    assert {workload.part.ranks for workload in load_workloads(["job"], {"owner": 1})} == {2}


def test_a_last_file_has_no_worst_step_either(cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    with embbench.capture(module := tables(), "job/"):
        call(module, [1, 2])
    assert cli("params", "job", "--step=worst").is_refusal("whole model", "ranks: 1")


def test_a_released_capture_misses_a_module_of_which_only_validation_is_left():
    shutil.copytree(FIXTURES / "capture-v2-row-wise", "job")
    next(Path("job").glob("*_lookups.1.*_module.rank1.npz")).unlink()
    assert all("missing-modules" in kinds(workload) for workload in load_workloads(["job"], {}))


def test_files_that_end_apart_say_how_far_they_are_read(monkeypatch):
    capture_two_ranks(monkeypatch, usual_step, steps=(5, 3))
    for workload in load_workloads(["job"], {"owner": 0}):
        assert (len(workload.job), kinds(workload)) == (3, ["files-end-apart"])
        assert "first 3 of 5 steps" in workload.notes[0].text


@pytest.mark.parametrize(
    ("error", "expected"), [(RuntimeError, ["ended-early"]), (StopIteration, [])]
)
def test_a_job_that_failed_ended_early(error, expected):
    with suppress(error), embbench.capture(module := tables(), "job/p"):
        call(module, [2])
        raise error
    for source, plan in (("job", None), ("job/p.npz", None), ("job", "balanced")):
        assert kinds(*load(WorkloadOptions((source,), plan=plan))) == expected


@pytest.mark.parametrize("plan", [None, "captured", "round-robin"])
@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize("are_vbe", [[False, True, True, True], [True, False, False, False]])
def test_fixed_and_vbe_calls_both_replay_as_they_ran(monkeypatch, are_vbe, name, plan):
    ids = []
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        with embbench.capture(module := tables(name and f"{name}{rank}"), "job/p") as captured:
            ids.append([call(module, [2 + n] * 2, is_vbe) for n, is_vbe in enumerate(are_vbe)])
        assert not captured.problems
    found = {}
    for workload in load(WorkloadOptions(("job",), plan=plan)):
        batches = numbered_batches(stored_workload(workload.to_spec(), []))
        assert (workload.part.calls, workload.part.frequency) == (2, len(batches) / 4)
        for step, batch in batches.items():
            found[workload.part.owner, step] = workload.layout == "vbe", batch.indices.tolist()
    assert found == {(r, n): (are_vbe[n], ids[r][n]) for r in (0, 1) for n in range(4)}
    model = embbench.describe("job").model
    assert (model.steps, model.features, model.table_bytes) == (4, 2, 2 * 100 * 8 * 4)


def test_the_path_of_a_capture_gives_every_kind_of_call():
    with embbench.capture(module := tables(), "p.npz") as captured:
        call(module, [3], is_vbe=False)
        call(module, [4], is_weighted=True)
        call(module, [5])
    assert [file.name for file in captured.files] == ["p.npz", "p.vbe.npz", "p.vbe2.npz"]
    workloads = load_workloads(["p.npz"], {})
    assert [(tuple(numbered_batches(one)), one.layout, one.weighted) for one in workloads] == [
        ((0,), "padded", False),
        ((1,), "vbe", True),
        ((2,), "vbe", False),
    ]
    assert all(verified("fbgemm", workload, ["step"]).samples_us for workload in workloads)


@pytest.mark.parametrize("mask", [None, torch.zeros(1).int()])
def test_the_weights_get_a_gradient_unless_a_mask_said_otherwise(mask):
    with embbench.capture(module := tables(), "job/p"):
        call(module, [2], is_weighted=True, feature_requires_grad=mask)
    for plan in (None, "row-wise"):
        (workload,) = load(WorkloadOptions(("job",), plan=plan))
        assert workload.weighted and workload.weight_gradients == (mask is None)


def test_so_they_do_in_a_capture_that_does_not_say():
    path = str(FIXTURES / "capture-v1.npz")
    assert "weight_gradients" not in json.loads(str(np.load(path)["meta"]))["fields"]
    assert load_workloads([path], {})[0].weight_gradients
    assert not load_workloads([path], {"weighted": False})[0].weight_gradients


@pytest.mark.parametrize("plan", [None, "balanced"])
def test_a_note_on_some_tables_names_them_all_once(plan):
    odd = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "max_norm": 1.0}
    model = Model({"a": tables("user", **odd), "b": tables("item", **odd), "c": tables("hour")})
    with embbench.capture(model, "job/"):
        model(lambda model: [call(module, [2]) for module in model.values()])
    notes = {call.table_names[0]: call.notes for call in load(WorkloadOptions(("job",), plan=plan))}
    (note,) = notes["user"]
    assert notes == {"user": (note,), "item": (note,), "hour": ()}
    assert set(note.text.partition(": ")[0].split(" and ")) == {"user", "item"}


def test_saved_batches_must_have_their_keys_in_one_order(cli):
    batch = {"indices": torch.arange(2), "lengths": torch.ones(2, 1).long()}
    torch.save([batch | {"keys": keys} for keys in (["a", "b"], ["b", "a"])], "t.pt")
    assert cli("params", "t.pt").is_refusal("batch 1", "features")


def test_a_larger_job_needs_a_plan_and_then_has_all_its_samples_once(cli, monkeypatch):
    capture_two_ranks(
        monkeypatch, lambda model: call(model["a"], [2, 3]) + call(model["b"], [1, 1])
    )
    flags = "--batch-scale=2", "--ranks=8"
    for source in ("job", "job/p.a.rank0.npz"):
        assert cli("params", source, *flags).is_refusal("--plan")
    loads = cli("params", "job", *flags, "--plan=row-wise", "--format=json").json["ranks"]
    assert sum(load["lookups"] for load in loads) == 2 * 4 * 2 * (5 + 2)


def test_a_features_lookups_come_only_from_the_steps_that_have_ids(cli):
    spec = (100, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)

    def described(name, every, growth=1):
        module = SplitTableBatchedEmbeddingBagsCodegen([spec] * 2)
        with embbench.capture(module, f"{name}/", every=every):
            for step in range(24):
                lengths = torch.tensor([0] + [1] * 8 + [growth * (5 + step + 60 * (step == 7))] * 8)
                module(torch.randint(100, (int(lengths.sum()),)), lengths.cumsum(0))
        return cli("params", name, "-o", f"{name}.json", "--format=json").json["per_feature"][0]

    for steady in (described("some", 4), described("fewer", 9)):
        assert [steady["lookups"][key] for key in ("mean", "min", "max", "total")] == [8] * 4
        assert (steady["bag_size"]["mean"], steady["bag_size"]["std"]) == (1, 0)
    described("all", 1)
    described("longer", 4, growth=10)
    codes = [cli("compare", "some.json", f"{n}.json").code for n in ("fewer", "all", "longer")]
    assert codes == [0, 0, 1]
