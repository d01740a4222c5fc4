"""Whatever a job does while it is captured goes as it would without the capture."""

import copy
import io
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import embbench
from embbench.recording.recording import Recording

INPUTS = torch.arange(2).int(), torch.arange(3).int()


def tables():
    spec = ("table", 10, 64, SparseType.INT8, EmbeddingLocation.HOST)
    module = IntNBitTableBatchedEmbeddingBagsCodegen([spec], device="cpu")
    module.fill_random_weights()
    return module


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = tables(), tables()

    def forward(self, indices, offsets):
        return self.first(indices, offsets) + self.second(indices, offsets)


class ShallowTracer(torch.fx.Tracer):
    def is_leaf_module(self, *_):
        return True


def as_graph(model):
    return torch.fx.GraphModule(model, ShallowTracer().trace(model))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"embbench" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("make", [Model, lambda: as_graph(Model())])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, torch.jit.script])
def test_a_duplicate_works_and_is_not_recorded(tmp_path, make, duplicate):
    model = make()
    with embbench.capture(model, tmp_path / "a"), embbench.capture(model, tmp_path / "b"):
        assert torch.equal(duplicate(model)(*INPUTS), model(*INPUTS))
    assert embbench.describe(tmp_path / "a").model.steps == 1


def test_overlapping_captures_leave_the_model_as_it_was(tmp_path):
    model = Model()
    model.forward = partial(Model.forward, model)
    before = [dict(vars(module)) for module in model.modules()]
    with ExitStack() as second:
        with embbench.capture(model, tmp_path / "a"):
            second.enter_context(embbench.capture(model, tmp_path / "b"))
            model(*INPUTS)
        model(*INPUTS)
    assert [vars(module).keys() for module in model.modules()] == [old.keys() for old in before]
    assert model.forward is before[0]["forward"]
    assert [embbench.describe(tmp_path / name).model.steps for name in "ab"] == [1, 2]


def test_ctrl_c_kills_the_job_with_its_signal(tmp_path):
    job = f"""
import signal, runpy, embbench
signal.signal(signal.SIGINT, signal.default_int_handler)
here = runpy.run_path({__file__!r})
model = here["Model"]()
with embbench.capture(model, "p"):
    model(*here["INPUTS"])
    signal.raise_signal(signal.SIGINT)
"""
    ended = subprocess.run([sys.executable, "-c", job], cwd=tmp_path, capture_output=True)
    assert ended.returncode == -signal.SIGINT, ended.stderr
    assert embbench.describe(tmp_path).model.steps == 1


@pytest.mark.parametrize("kind", [TimeoutError, SystemExit, KeyboardInterrupt])
def test_what_a_signal_handler_raises_in_our_code_reaches_the_job(tmp_path, monkeypatch, kind):
    def handler(*_):
        raise kind

    model, earlier_handler = Model(), signal.signal(signal.SIGUSR1, handler)
    with embbench.capture(model, tmp_path) as captured:
        with monkeypatch.context() as patch, pytest.raises(kind):
            patch.setattr(Recording, "keep", lambda *_: signal.raise_signal(signal.SIGUSR1))
            model(*INPUTS)
        model(*INPUTS)
    signal.signal(signal.SIGUSR1, earlier_handler)
    assert not captured.problems


def test_a_step_that_was_cut_short_is_not_the_models(tmp_path):
    model = Model()
    with pytest.raises(SystemExit), embbench.capture(model, tmp_path):
        model(*INPUTS)
        model.second.register_forward_pre_hook(lambda *_: sys.exit(3))
        model(*INPUTS)
    assert embbench.describe(tmp_path).model.steps == 1


def test_a_full_disk_keeps_the_earlier_capture(tmp_path):
    module, path, limits = tables(), tmp_path / "p.npz", resource.getrlimit(resource.RLIMIT_FSIZE)
    with embbench.capture(module, path):
        module(*INPUTS)
    earlier = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with embbench.capture(module, path) as captured:
            module(*INPUTS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot save" in captured.problems[0] and not captured.files
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == earlier
