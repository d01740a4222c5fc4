import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embbench.backends.protocol import LEARNING_RATE, decline, to_device
from embbench.backends.registry import target_of
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.worker.loading import load_backend
from embbench.workload.inputs import timed_batches
from tests.support.helpers import EDGE_SHAPES, tiny, verified

CPU = torch.device("cpu")


@pytest.mark.parametrize("backend", ["fbgemm", "torch"])
@pytest.mark.parametrize("shape", EDGE_SHAPES)
def test_edge_shapes(backend, shape):
    assert len(verified(backend, tiny(**EDGE_SHAPES[shape])).samples_us) == 3


@pytest.mark.parametrize("backend", ["fbgemm", "torch"])
@pytest.mark.parametrize(
    ("pooling", "rows", "output", "optimizer"),
    list(
        itertools.product(
            ["sum", "mean", "weighted"],
            ["fp32", "fp16"],
            ["fp32", "fp16"],
            ["sgd", "rowwise-adagrad"],
        )
    ),
)
def test_kernel_options(backend, pooling, rows, output, optimizer):
    fields = {"weighted": True} if pooling == "weighted" else {"pooling": pooling}
    fields |= {"weights_dtype": rows, "output_dtype": output, "optimizer": optimizer}
    workload = tiny(
        batch_sizes=[[200, 90], [40, 0]],
        rows=[3, 900],
        dim=[8, 20],
        bag_size=30,
        bag_std=30,
        **fields,
    )
    assert verified(backend, workload).samples_us


@pytest.mark.parametrize("backend", ["fbgemm", "torch"])
@pytest.mark.parametrize(
    "fields", [{"dim": [4, 12]}, {"index_dtype": "int32", "weighted": True}, {"pooling": "none"}]
)
def test_padded_and_unpooled(backend, fields):
    assert verified(backend, tiny(layout="padded", bag_std=2, **fields)).samples_us


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "fp8", "int8", "int4", "int2"])
@pytest.mark.parametrize(
    "fields", [{"dim": [4, 12], "weighted": True}, {"pooling": "mean"}, {"pooling": "none"}]
)
def test_inference_rows(dtype, fields):
    workload = tiny(
        layout="padded", weights_dtype=dtype, rows=1500, bag_std=2, output_dtype="fp16", **fields
    )
    assert verified("fbgemm-nbit", workload, ["forward"]).samples_us


@pytest.mark.parametrize(
    ("backend", "device", "phase", "fields", "words"),
    [
        ("fbgemm-nbit", "cpu", "forward", {}, "--layout padded"),
        ("fbgemm-nbit", "cpu", "backward", {"layout": "padded"}, "forward only"),
        (
            "fbgemm-nbit",
            "cpu",
            "forward",
            {"layout": "padded", "weights_dtype": "int2", "dim": 6},
            "multiple of 4",
        ),
        ("fbgemm", "cpu", "forward", {"weights_dtype": "bf16"}, "not bf16"),
        ("fbgemm", "cpu", "forward", {"output_dtype": "bf16"}, "only on CUDA"),
        ("fbgemm", "cpu", "forward", {"placement": "uvm"}, "needs a CUDA device"),
        ("torch", "cuda", "forward", {"placement": "uvm"}, "no --placement uvm"),
        ("torch", "cpu", "forward", {"weights_dtype": "int4"}, "fbgemm-nbit"),
        ("triton", "cuda", "backward", {"optimizer": "adam"}, "no --optimizer adam"),
        ("triton", "cuda", "forward", {"pooling": "none"}, "use --pooling sum or mean"),
    ],
)
def test_backends_decline_with_a_reason(backend, device, phase, fields, words):
    assert words in decline(
        load_backend(target_of(backend)), tiny(**fields), torch.device(device), phase
    )


@given(st.data())
def test_torch_on_random_workloads(data):
    count = data.draw(st.integers(1, 4))
    fields = {
        "dim": st.lists(st.integers(1, 9), min_size=count, max_size=count),
        "feature_tables": st.permutations([*range(count), 0]),
        "bag_size": st.floats(0, 5),
        "pooling": st.sampled_from(["sum", "mean"]),
        "weighted": st.booleans(),
        "weights_dtype": st.sampled_from(["fp32", "fp16", "bf16"]),
        "output_dtype": st.sampled_from(["fp32", "fp16", "bf16"]),
        "index_dtype": st.sampled_from(["int32", "int64"]),
        "optimizer": st.sampled_from(["sgd", "rowwise-adagrad", "adam"]),
        "layout": st.sampled_from(["vbe", "padded"]),
        "ranks": st.integers(1, 3),
    }
    workload = tiny(
        features=count + 1, batch_size=6, batch_std=2, **data.draw(st.fixed_dictionaries(fields))
    )
    assert verified("torch", workload).samples_us


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_step_is_what_autograd_and_torch_optim_give(optimizer):
    """Ties the torch backend, and through it the reference, to code that shares nothing with
    either.
    """
    workload = tiny(batch_sizes=[[9]], rows=2, bag_size=4, pooling="mean", optimizer=optimizer)
    backend = TorchBag(workload, Tables(workload, CPU), CPU)
    backend.start_training()
    theirs = torch.nn.EmbeddingBag.from_pretrained(
        Tables(workload, CPU).tensor(0), False, include_last_offset=True
    )
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](
        theirs.parameters(), lr=LEARNING_RATE
    )
    for batch in (to_device(workload, batch, CPU) for batch in timed_batches(workload)):
        gradient = torch.linspace(-1, 2, 72)
        backend.backward(batch, backend.forward(batch), gradient)
        stepper.zero_grad()
        theirs(batch.indices, batch.offsets).backward(gradient.view(9, 8))
        stepper.step()
    torch.testing.assert_close(backend.read_rows(0, torch.arange(2)), theirs.weight.detach())


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_stored_rows_are_exact_and_distinct(dtype):
    tables = Tables(tiny(rows=2100, weights_dtype=dtype), CPU)
    stored = [tables.tensor(table).double() for table in (0, 1)]
    assert torch.equal(stored[1], tables.exact_rows(1, torch.arange(2100)))
    assert len(torch.cat(stored).unique(dim=0)) == 4200
