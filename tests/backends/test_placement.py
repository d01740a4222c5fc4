"""Fake tensors refuse an operation that mixes devices, even where there is no GPU."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.worker.verify.inputs import Inputs
from embbench.worker.verify.outputs import expected_bags
from embbench.workload.batches import draw_batches
from embbench.workload.layout import OutputLayout
from tests.support.helpers import tiny

# A CPU build cannot slice a fake CUDA tensor. The code takes its GPU path on any device but the
# CPU.
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "meta")


@pytest.mark.parametrize(
    "fields", [{}, {"dim": [4, 8], "weighted": True, "pooling": "mean", "optimizer": "adam"}]
)
def test_torch_backend_and_reference_stay_on_the_device(fields):
    workload = tiny(**fields)
    host = draw_batches(workload)[0]
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        tables = Tables(workload, DEVICE)
        backend, batch = TorchBag(workload, tables, DEVICE), to_device(workload, host, DEVICE)
        output = backend.forward(batch)
        backend.start_training()
        backend.backward(batch, output, torch.ones_like(output))
        inputs = Inputs(workload, host, OutputLayout(workload, host), batch)
        expected, tolerance = expected_bags(inputs, 0, np.arange(3), tables.exact_rows)
        with pytest.raises(RuntimeError, match="device"):
            output + torch.ones(output.shape)
    assert (output.device, output.shape) == (DEVICE, OutputLayout(workload, host).shape)
    assert expected.device == tolerance.device == DEVICE
