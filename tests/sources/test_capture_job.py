"""A capture is the whole job, and survives it."""

import os
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.utils.checkpoint import checkpoint

import embbench
from embbench.notes import substitute_needed
from embbench.recording import saving
from embbench.sources.traces.growing_archive import GrowingArchive, intact_part
from embbench.worker.survey import describe
from tests.support.helpers import load_workloads, numbered_batches

SIZES = np.array([[[40 + step % 3, 50], [10 + step, 12]] for step in range(40)])
SIZES[17, 1, 1] = 333


def module():
    spec = (1000, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)
    return SplitTableBatchedEmbeddingBagsCodegen([spec] * 2)


def call(tables, matrix=((2,), (1,))):
    bags = int(np.sum(matrix))
    ids = torch.randint(1000, (3 * bags,))
    matrix = matrix if isinstance(matrix, list) else np.array(matrix).tolist()
    tables(ids, torch.arange(bags + 1) * 3, batch_size_per_feature_per_rank=matrix)
    return ids.numpy()


def loaded(*sources, **flags):
    return load_workloads(list(map(str, sources)), flags)


def capture_a_call(path, model=None):
    model = model or module()
    with embbench.capture(model, path) as captured:
        for tables in model.values() if isinstance(model, torch.nn.ModuleDict) else [model]:
            call(tables)
    return captured


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = module(), module()

    def forward(self, *calls):
        return [call(getattr(self, name), [[bags], [1]]) for name, bags in calls]


@pytest.mark.parametrize("options", [{"every": 10}, {"max_bytes": 45_000}])
def test_every_steps_sizes_and_the_ids_of_the_largest(tmp_path, options):
    tables, path, reused = module(), tmp_path / "p.npz", [[0, 0], [0, 0]]
    ids = []
    with embbench.capture(tables, path, **options) as captured:
        for matrix in SIZES:
            reused[0][:], reused[1][:] = matrix.tolist()
            ids.append(call(tables, reused))
    (workload,), params = loaded(path), embbench.describe(path)
    assert not captured.problems and np.array_equal(workload.job.sizes, SIZES)
    assert (params.steps, params.worst_step, params.batch_size.max) == (40, 17, 333)
    assert params.indices == 3 * SIZES[params.typical_step].sum()
    kept = sorted({int(key.split("/")[0]) for key in np.load(path) if key[0].isdigit()})
    assert kept[0] == 0 and kept[-1] >= 30 and set(workload.steps) <= set(kept) - {17}
    assert describe(workload).record.params.typical_step in workload.steps

    (worst,) = loaded(path, step="worst")
    assert np.array_equal(numbered_batches(worst)[17].indices, ids[17]) and not worst.notes
    (other,) = loaded(path, step=13)
    batch = numbered_batches(other)[13]
    assert np.array_equal(batch.matrix, SIZES[13]) and set(np.diff(batch.offsets)) == {3}
    assert [note.kind for note in other.notes] == ["ids-borrowed"]


def test_sizes_need_no_room(tmp_path):
    tables = module()
    with embbench.capture(tables, tmp_path / "p.npz", max_bytes=0) as captured:
        for matrix in SIZES[:20]:
            call(tables, matrix)
    assert "max_bytes" in captured.problems[0]
    assert embbench.describe(tmp_path / "p.npz").worst_step == 17
    (worst,) = loaded(tmp_path / "p.npz", step="worst")
    assert len(numbered_batches(worst)[17].indices) == 3 * SIZES[17].sum()


def test_a_ranks_worst_step_is_kept_in_all_its_modules(tmp_path):
    model = Model()
    with embbench.capture(model, tmp_path / "p", every=100):
        ids = [model(("user", a), ("item", b)) for a, b in [(9, 1), (1, 9), (7, 7), (1, 1)]]
    item, user = loaded(tmp_path, step="worst")
    for workload, real in zip((user, item), ids[2], strict=True):
        assert np.array_equal(numbered_batches(workload)[2].indices, real)
    assert embbench.describe(tmp_path).model.worst_step == 2


def test_validation_is_apart_and_a_second_call_counts(tmp_path):
    model = Model()
    with embbench.capture(model, tmp_path / "p.npz", every=2) as captured:
        for _ in range(3):
            with torch.no_grad():
                model(("user", 99))
            model(("user", 4), ("item", 5), ("user", 6))
    assert not captured.problems
    workloads = {workload.name: workload for workload in loaded(tmp_path)}
    assert {
        name: (one.part.model, one.part.calls, len(one.job), one.batch_sizes[0], one.phases)
        for name, one in workloads.items()
    } == {
        "p.user": ("p", 3, 3, (4,), ()),
        "p.item": ("p", 3, 3, (5,), ()),
        "p.user.call2": ("p", 3, 3, (6,), ()),
    }
    (validation,) = loaded(tmp_path / "p.user.eval.npz")
    assert (validation.batch_sizes[0], validation.phases) == ((99,), ("forward",))
    assert substitute_needed(validation.notes, ["backward"])
    assert embbench.describe(tmp_path).model.batch_size.max == 6


def test_the_files_are_written_while_the_job_runs(tmp_path, monkeypatch):
    has_saved, update = threading.Event(), GrowingArchive.update
    monkeypatch.setattr(saving, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(GrowingArchive, "update", lambda *given: (update(*given), has_saved.set()))
    tables = module()
    with embbench.capture(tables, tmp_path / "job" / "p.npz"):
        call(tables)
        assert has_saved.wait(30)
        shutil.copy(tmp_path / "job" / "p.npz", tmp_path)
    assert loaded(tmp_path)[0].batch_sizes == ((2,), (1,))


def test_a_write_cut_short_anywhere_leaves_the_one_before(tmp_path):
    path, first = tmp_path / "p.npz", np.arange(50)
    archive = GrowingArchive(path, lambda _: None)
    archive.update({"a": first, "dropped": first})
    before = path.read_bytes()
    archive.update({"a": first, "b": np.full(20, 0x06054B50)})  # a zip's own end mark
    after = path.read_bytes()
    assert after.startswith(before) and np.load(path).files == ["growing", "a", "b"]
    for length in range(len(before), len(after), 7):
        path.write_bytes(after[:length])
        assert np.array_equal(np.load(intact_part(path))["dropped"], first)


@pytest.mark.parametrize(
    ("path", "file"),
    [
        (".", "capture.npz"),
        ("new/deep/", "new/deep/capture.npz"),
        ("prod", "prod.npz"),
        ("prod.v2", "prod.v2.npz"),
        (Path("~/a/prod.npz"), "a/prod.npz"),
    ],
)
def test_natural_paths(tmp_path, monkeypatch, path, file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        captured = capture_a_call(path)
        assert (captured.files, captured.problems) == ([tmp_path / file], [])
    assert len(loaded(os.path.expanduser(path))) == 1


def test_a_private_capture_stays_private(tmp_path):
    (file,) = capture_a_call(tmp_path).files
    file.chmod(0o600)
    assert capture_a_call(tmp_path).files == [file] and file.stat().st_mode & 0o777 == 0o600


def test_nothing_is_overwritten_or_mixed(tmp_path):
    np.savez(tmp_path / "data.npz", labels=np.arange(5))
    captured = capture_a_call(tmp_path / "data.npz")
    assert np.load(tmp_path / "data.npz").files == ["labels"]
    assert captured.files == [tmp_path / "data-2.npz"] and "data-2" in captured.problems[0]

    for names in (["old", "x"], ["a b", "a_b"]):
        model = torch.nn.ModuleDict({name: module() for name in names})
        capture_a_call(tmp_path / "job" / "p.npz", model)
    workloads = loaded(tmp_path / "job")
    assert {workload.name for workload in workloads} == {"p.a_b", "p.a_b.2"}
    assert "p.old.npz" in workloads[0].notes[0].text


def test_two_folders_are_two_models_or_the_hosts_of_one(tmp_path, monkeypatch):
    for folder, rank in (("a", 0), ("b", 0), ("c", 1)):
        monkeypatch.setenv("RANK", str(rank))
        capture_a_call(tmp_path / folder / "p.npz")
    assert list(embbench.describe(tmp_path / "a", tmp_path / "b").models) == ["a.p", "b.p"]
    model = embbench.describe(tmp_path / "a", tmp_path / "c").model
    assert model.batch_size_per_feature_per_rank == [[2, 2], [1, 1]]


def test_a_compiled_call_is_named_at_once_and_compiles_as_it_did(tmp_path):
    class Tables(SplitTableBatchedEmbeddingBagsCodegen):
        def forward(self, indices, offsets):
            return indices + offsets

    graphs = []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = Tables([(10, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)])

        def forward(self, ids):
            return self.tables(ids, ids) * 2

    model = torch.compile(Holder(), backend=backend, fullgraph=True)
    model(torch.arange(2))
    with embbench.capture(model, tmp_path / "p.npz") as captured:
        model(torch.arange(2))
        assert "torch.compile" in captured.problems[0]
        with torch.compiler.set_stance("force_eager"):
            model(torch.tensor([0, 2]))
    assert graphs[0] == graphs[-1] and captured.files


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("wraps_the_model", [False, True])
def test_call_that_checkpointing_repeats_is_one_step(tmp_path, is_reentrant, wraps_the_model):
    class Checkpointed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = module()

        def loss(self, scale, bags):
            inputs = torch.arange(bags + 1), torch.arange(bags + 2)
            pooled = self.tables(*inputs, batch_size_per_feature_per_rank=[[bags], [1]])
            return (pooled * scale).sum()

        def forward(self, scale, bags):
            if wraps_the_model:
                return self.loss(scale, bags)
            return checkpoint(self.loss, scale, bags, use_reentrant=is_reentrant)

    model, scale = Checkpointed(), torch.ones(1, requires_grad=True)
    step = partial(checkpoint, model, use_reentrant=is_reentrant) if wraps_the_model else model
    with embbench.capture(model, tmp_path / "p.npz") as captured:
        for bags in (3, 4, 5):
            step(scale, bags).backward()
    assert not captured.problems
    # The reentrant kind makes its first call without gradients.
    assert [file.name for file in captured.files] == ["p.npz", "p.eval.npz"][: 1 + is_reentrant]
    assert not loaded(tmp_path)[0].notes
    batches = dict(numbered_batches(loaded(tmp_path / "p.npz")[0]))
    assert {number: batch.matrix[0, 0] for number, batch in batches.items()} == {0: 3, 1: 4, 2: 5}
