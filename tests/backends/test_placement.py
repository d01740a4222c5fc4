"""Fake tensors refuse an operation that mixes devices, even where there is no GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from embbench.backends.protocol import to_device
from embbench.backends.reference import Reference
from embbench.backends.tables import Tables
from embbench.backends.torch_bag import TorchBag
from embbench.workload.batches import draw_batches
from embbench.workload.layout import OutputLayout
from tests.support.helpers import tiny

CUDA = torch.device("cuda", 0)


class WithoutDeviceGuard(TorchFunctionMode):
    """A CPU build cannot run the few methods that select the device before they dispatch; these are their operators."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.contiguous:
            return arguments[0].clone(memory_format=torch.contiguous_format)
        if function is not torch.Tensor.__getitem__:
            return function(*arguments, **(keywords or {}))
        tensor, index = arguments
        if isinstance(index, int):
            return tensor.select(0, index)
        for dim, span in enumerate(index if isinstance(index, tuple) else [index]):
            tensor = torch.ops.aten.slice(tensor, dim, span.start, span.stop)
        return tensor


@pytest.mark.parametrize("fields", [{}, {"dim": [4, 8], "weighted": True, "pooling": "mean", "optimizer": "adam"}])
def test_torch_backend_and_reference_stay_on_the_device(fields):
    workload = tiny(**fields)
    host = draw_batches(workload)[0]
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), WithoutDeviceGuard():
        tables = Tables(workload, CUDA)
        backend, batch = TorchBag(workload, tables, CUDA), to_device(workload, host, CUDA)
        output = backend.forward(batch)
        backend.start_training()
        backend.backward(batch, output, torch.ones_like(output))
        expected = next(Reference(workload, tables, CUDA).output(host, OutputLayout(workload, host), 0))
        with pytest.raises(RuntimeError, match="device"):
            output + torch.ones(output.shape)
    assert (output.device, output.shape) == (CUDA, OutputLayout(workload, host).shape)
    assert expected.values.device == expected.tolerance.device == CUDA
