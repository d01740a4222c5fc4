"""A capture leaves TorchRec's pipelines as they are, and keeps each batch's calls together."""

import gc
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline import experimental_pipelines as experimental
from torchrec.distributed.train_pipeline import train_pipelines as pipelines
from torchrec.distributed.train_pipeline.pipeline_stage import SparseDataDistUtil

import embbench
from embbench.sources.captures import open_trace
from tests.support.pipelined_model import CPU, SAMPLES, batch, sharded_model
from tests.support.processes import eventually

STREAM = MagicMock(device=CPU)


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: STREAM)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)


@pytest.fixture
def one_rank(without_a_gpu):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def prefetching(*arguments):
    pipeline = pipelines.PrefetchTrainPipelineSparseDist(*arguments)
    pipeline._data_dist_stream = STREAM  # without one, it prefetches nothing and fails
    return pipeline


def staged(model, optimizer, _, lookup_stream=None):
    sparse = SparseDataDistUtil(model, STREAM, embedding_lookup_stream=lookup_stream)
    stages = [sparse.start_sparse_data_dist_stage()]
    stages += [sparse.start_embedding_lookup_stage()] if lookup_stream else []
    pipeline = pipelines.StagedTrainPipeline(stages, compute_stream=STREAM)

    def progress(batches):
        loss, output = model(pipeline.progress(batches))
        loss.backward()
        optimizer.step()
        return output

    return SimpleNamespace(progress=progress)


def cpu_sparse(*arguments, **options):
    pipeline = experimental.EvalPipelineCPUSparse(*arguments, **options)
    pipeline._get_or_alloc_pinned = lambda _, tensor: torch.empty_like(tensor)
    return pipeline


# Each comes with the number of batches by which its lookups lead at the end of a step.
PIPELINES = {
    "base": (pipelines.TrainPipelineBase, 0),
    "sparse-dist": (pipelines.TrainPipelineSparseDist, 0),
    "lite": (pipelines.TrainPipelineSparseDistLite, 0),
    "fused": (pipelines.TrainPipelineFusedSparseDist, 0),
    "semi-sync": (partial(pipelines.TrainPipelineSemiSync, start_batch=3), 1),
    "prefetch": (prefetching, 0),
    "eval": (pipelines.EvalPipelineSparseDist, 0),
    "eval-fused": (pipelines.EvalPipelineFusedSparseDist, 0),
    "eval-prefetch": (
        partial(pipelines.EvalPipelineFusedSparseDist, enable_embedding_lookup_prefetch=True),
        1,
    ),
    "staged": (staged, 0),
    "staged-lookup": (partial(staged, lookup_stream=STREAM), 1),
    "hybrid": (experimental.TrainEvalHybridPipelineBase, 0),
    "threaded": (experimental.TrainPipelineSparseDistT, 0),
    "cpu-sparse": (cpu_sparse, 2),
}


def train(make, names, folder=None):
    """Captures steps 0 and 1, and then 3 to 5, of eight."""
    model, optimizer = sharded_model(names)
    pipeline, batches = make(model, optimizer, CPU), map(batch, range(SAMPLES))
    losses, captures = [], []
    for name, steps in (("early", 2), (None, 1), ("late", 3), (None, 2)):
        with ExitStack() as stack:
            if name and folder:
                captures.append(stack.enter_context(embbench.capture(model, folder / name / "p")))
            losses += [pipeline.progress(batches).item() for _ in range(steps)]
    return losses, *captures


def first_id(trace, step):
    return int(trace.batch(step).indices[0])


def batches_by_step(file):
    trace = open_trace(file)
    assert list(trace.steps.kept) == trace.steps.numbers.tolist()
    numbers = {step: first_id(trace, step) for step in trace.steps.kept}
    for step, number in numbers.items():
        assert trace.matrix(step).tolist() == [[number + 1]]
        assert trace.batch(step).indices.tolist() == [number] * (number + 1)
        # A sequence's inverse indices are seen only as its batch enters the pipeline.
        if not (step == 0 and file.match("late/*.sequence.*")):
            _, inverse = trace.inverse_indices(step)
            assert np.array_equal(inverse, [np.arange(SAMPLES) % (number + 1)])
    return numbers


@pytest.mark.parametrize(
    ("kind", "names"),
    [*product(PIPELINES, ["first", "first+second"]), ("semi-sync", "first+sequence")],
)
def test_entered_early_and_late(one_rank, tmp_path, kind, names):
    (make, lead), names = PIPELINES[kind], names.split("+")
    losses, early, late = train(make, names, tmp_path)
    assert [losses] == list(train(make, names))
    for captured, numbers in ((early, range(2 + lead)), (late, range(3 + lead, 6 + lead))):
        assert not captured.problems
        assert list(map(batches_by_step, captured.files)) == [dict(enumerate(numbers))] * len(names)


@pytest.mark.parametrize(
    ("kind", "numbers"), [("sparse-dist", [3, 4, 5]), ("fused", [3, 4, 5]), ("semi-sync", [4, 5])]
)
def test_a_module_that_is_not_pipelined_stays_with_its_batch(one_rank, tmp_path, kind, numbers):
    _, early, late = train(PIPELINES[kind][0], ("late", "first"), tmp_path)
    for captured, whole in ((early, [0, 1]), (late, numbers)):
        left_to_the_model, pipelined = map(batches_by_step, captured.files)
        assert left_to_the_model == dict(enumerate(whole))
        assert left_to_the_model.items() <= pipelined.items()
        assert embbench.describe(captured.files[0].parent).model.steps == len(whole)


def test_it_is_refused_where_the_lookups_are_two_batches_ahead(one_rank, tmp_path):
    _, *captures = train(PIPELINES["staged-lookup"][0], ("late", "first"), tmp_path)
    for captured in captures:
        assert len(captured.files) == 1 and "two batches ahead" in captured.problems[0]


def train_one_of_two_ranks(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    train(pipelines.TrainPipelineSemiSync, ("late", "first"), folder / "semi-sync")
    stepping_in_backward = partial(experimental.TrainPipelineSparseDistBwdOpt, site_fqn="first")
    train(stepping_in_backward, ("late", "first"), folder / "backward")


def test_ranks_with_different_modules_agree_on_the_steps(tmp_path):
    gc.collect()  # a child crashes if it frees an earlier test's process group, without its threads
    ranks = torch.multiprocessing.start_processes(
        train_one_of_two_ranks, (tmp_path,), nprocs=2, join=False, daemon=True, start_method="fork"
    )
    assert eventually(lambda: ranks.join(1), 200)
    for kind, first_batch in (("semi-sync", 4), ("backward", 3)):
        traces = map(open_trace, (tmp_path / kind / "late").glob("*.npz"))
        assert [first_id(trace, 0) for trace in traces] == [first_batch] * 2


def test_a_pipeline_detaches_and_runs_dry_under_a_capture(one_rank, tmp_path):
    model, optimizer = sharded_model(("first",))
    pipeline = pipelines.TrainPipelineSparseDist(model, optimizer, CPU)
    batches = map(batch, [0, 1, 3, 4])
    with pytest.raises(StopIteration), embbench.capture(model, tmp_path) as captured:
        pipeline.progress(batches), pipeline.progress(batches)
        pipeline.detach()(batch(2))
        while True:
            pipeline.progress(batches)
    assert batches_by_step(captured.files[0]) == dict(enumerate(range(5)))
