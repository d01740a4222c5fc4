from importlib.util import find_spec

import pytest
import torch

from embbench.backends.protocol import decline
from embbench.backends.registry import BUILT_IN
from embbench.measure import devices
from embbench.measure.survey import load_backend
from tests.support.helpers import EDGE_SHAPES, tiny, verified

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
OPTIONS = {
    "mean": {"pooling": "mean", "optimizer": "sgd"},
    "weighted fp16": {"weighted": True, "weights_dtype": "fp16", "output_dtype": "fp16"},
    "bf16 output, int32": {"output_dtype": "bf16", "index_dtype": "int32"},
    "adam": {"optimizer": "adam"},
}


@pytest.mark.parametrize("backend", BUILT_IN)
@pytest.mark.parametrize("case", EDGE_SHAPES | OPTIONS)
def test_kernels(backend, case):
    if backend.startswith("fbgemm") and not find_spec("fbgemm_gpu"):
        pytest.skip("needs FBGEMM")
    workload, kernel = tiny(**(EDGE_SHAPES | OPTIONS)[case]), load_backend(BUILT_IN[backend].target)
    reasons = {phase: decline(kernel, workload, CUDA, phase) for phase in ("forward", "backward")}
    if reasons["forward"]:
        pytest.skip(reasons["forward"])
    measurement = verified(backend, workload, [phase for phase in reasons if not reasons[phase]], "cuda:0")
    assert len(measurement.gpu_activity.host_us) == len(measurement.samples_us) == 3


def test_the_clock_waits_for_the_device():
    finished = torch.cuda.Event()
    devices.clock_for(CUDA, "cold").time(lambda: (torch.cuda._sleep(50_000_000), finished.record()))
    assert finished.query()


def test_run_chooses_the_gpu(cli):
    result = cli("run", "--backend", "torch", "--processes", "2", "--format", "json")
    environment = result.json["environment"]
    assert (result.code, environment["device"], environment["cache"]) == (0, "cuda:0", "cold")
    assert environment["hardware"]["gpu"]["name"] == torch.cuda.get_device_name(0)
    assert all(case["host_median_us"] and case["peak_memory_bytes"] > 48e6 for case in result.json["cases"])
