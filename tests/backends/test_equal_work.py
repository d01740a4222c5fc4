"""Weight gradients and element-wise Adagrad, on the real libraries."""

import pytest
import torch

from embbench.backends.protocol import Backend, Batch, decline
from embbench.backends.registry import target_of
from embbench.backends.tables import Tables
from embbench.backends.torch import sparse
from embbench.backends.torch.bag import TorchBag
from embbench.errors import UserError
from embbench.worker.loading import load_backend
from tests.support.helpers import EDGE_SHAPES, tiny, verified

CPU = torch.device("cpu")
WITH_GRADIENTS = {"weighted": True, "weight_gradients": True}


def stepped(name, **fields):
    """A backend and its batch after one step, and the weight gradients that belong to it."""
    workload = tiny(batch_sizes=[[1], [1], [1]], dim=[4, 8, 4], weighted=True, **fields)
    tables = Tables(workload, CPU)
    backend = load_backend(target_of(name))(workload, tables, CPU)
    indices, starts = torch.tensor([3, 3, 7, 1, 2, 9]), [0, 2, 3, 6]
    batch = Batch(indices, torch.tensor(starts), torch.linspace(0.3, 1, 6), [[1]] * 3, starts)
    backend.start_training()
    output = backend.forward(batch)
    gradient = torch.linspace(-1, 2, 16)
    backend.backward(batch, output, gradient.view_as(output).clone())
    expected = [
        tables.tensor(table)[rows].float() @ per_bag
        for table, (rows, per_bag) in enumerate(
            zip(indices.split([2, 1, 3]), gradient.split([4, 8, 4]), strict=True)
        )
    ]
    return backend, batch, torch.cat(expected)


@pytest.mark.parametrize("name", ["fbgemm", "torch"])
@pytest.mark.parametrize("layout", ["vbe", "padded"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_weight_gradients_are_of_the_rows_before_the_step(name, layout, dtype, monkeypatch):
    monkeypatch.setattr(sparse, "CPU_PIECE_ELEMENTS", 8)
    backend, batch, expected = stepped(
        name, weight_gradients=True, layout=layout, weights_dtype=dtype
    )
    torch.testing.assert_close(backend.read_weight_gradients(), expected)
    assert not batch.per_sample_weights.requires_grad


@pytest.mark.parametrize("layout", ["vbe", "padded"])
def test_fbgemm_skips_weight_gradients_by_default(layout):
    backend, batch, _ = stepped("fbgemm", layout=layout)
    output = backend.forward(batch)
    assert output.requires_grad
    batch.per_sample_weights.requires_grad_()  # so that whatever FBGEMM computes is kept
    backend.forward(batch).backward(torch.ones_like(output))
    assert not batch.per_sample_weights.grad.any()


@pytest.mark.parametrize("backend", ["fbgemm", "torch"])
@pytest.mark.parametrize("shape", EDGE_SHAPES)
def test_weight_gradients_on_edge_shapes(backend, shape):
    assert verified(backend, tiny(**EDGE_SHAPES[shape], **WITH_GRADIENTS)).samples_us


@pytest.mark.parametrize(
    "fields", [{"pooling": "mean"}, {"weights_dtype": "bf16"}, {"index_dtype": "int32"}]
)
def test_weight_gradients_where_only_torch_runs(fields):
    assert verified("torch", tiny(dim=[4, 6], bag_std=2, **fields, **WITH_GRADIENTS)).samples_us


def test_a_backend_without_weight_gradients_declines_only_their_backward():
    class Released(TorchBag):
        read_weight_gradients = Backend.read_weight_gradients

    assert "--weight-gradients" in decline(Released, tiny(**WITH_GRADIENTS), CPU, "backward")
    assert decline(Released, tiny(**WITH_GRADIENTS), CPU, "forward") is None
    assert decline(Released, tiny(weighted=True), CPU, "backward") is None


def test_weight_gradients_need_weights():
    with pytest.raises(UserError, match="--weight-gradients needs --weighted"):
        tiny(weight_gradients=True)


@pytest.mark.parametrize(
    ("backend", "layout"), [("torch", "vbe"), ("torch", "padded"), ("fbgemm", "padded")]
)
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_adagrad(backend, layout, dtype, pooling):
    workload = tiny(optimizer="adagrad", layout=layout, weights_dtype=dtype, pooling=pooling)
    assert verified(backend, workload).samples_us


def test_fbgemm_declines_adagrad_where_the_library_refuses_it():
    fbgemm = load_backend(target_of("fbgemm"))
    assert "--layout padded" in decline(fbgemm, tiny(optimizer="adagrad"), CPU, "forward")
    with pytest.raises(AssertionError, match="Variable batch size"):
        stepped("fbgemm", optimizer="adagrad")


def test_stochastic_rounding_changes_nothing_on_a_cpu():
    """Which is why the note on unequal work leaves it out there."""
    rows = []
    for is_stochastic in (True, False):
        backend, _, _ = stepped("fbgemm", weights_dtype="fp16", stochastic_rounding=is_stochastic)
        rows.append(torch.cat([backend.read_rows(t, torch.arange(10)) for t in range(3)], dim=1))
    assert torch.equal(*rows)
