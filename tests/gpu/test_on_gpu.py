"""Tests for a real GPU, in unittest, since scripts/gpu-check runs them without pytest."""

import os
import unittest
from importlib.util import find_spec

import torch

from embbench.backends.protocol import to_device
from embbench.backends.registry import BUILT_IN
from embbench.backends.tables import Tables
from embbench.report.records import Settings
from embbench.worker.bench import Bench
from embbench.worker.clocks import cuda, devices
from embbench.worker.messages import Job
from embbench.worker.phases import PHASES
from embbench.worker.survey import load_backend, why_declined
from embbench.workload.batches import draw_batches
from tests.support.helpers import EDGE_SHAPES, tiny, verified

DEVICE = torch.device(
    os.environ.get("EMBBENCH_TEST_DEVICE", "cuda:0")
)  # "cpu" rehearses these tests
on_gpu = unittest.skipUnless(DEVICE.type == "cuda", "needs a CUDA device")
CASES = EDGE_SHAPES | {
    "mean": {"pooling": "mean", "optimizer": "sgd"},
    "mean, fp16 output": {"pooling": "mean", "output_dtype": "fp16"},
    "weighted fp16": {"weighted": True, "weights_dtype": "fp16", "output_dtype": "fp16"},
    "bf16 rows": {"weights_dtype": "bf16"},
    "bf16 output, int32": {"output_dtype": "bf16", "index_dtype": "int32"},
    "adam": {"optimizer": "adam"},
    "hot wide rows": {
        "batch_sizes": [[300, 7], [0, 90]],
        "dim": [128, 320],
        "bag_size": 20,
        "zipf": 1.3,
    },
    "padded": {"layout": "padded"},
    "unpooled": {"layout": "padded", "pooling": "none"},
    "uvm": {"placement": "uvm"},
    "uvm-cached": {"placement": "uvm-cached", "rows": 5000},
    **{
        dtype: {"layout": "padded", "weights_dtype": dtype, "dim": 32}
        for dtype in ("fp8", "int8", "int4", "int2")
    },
}


@unittest.skipUnless(DEVICE.type == "cpu" or torch.cuda.is_available(), "needs a CUDA device")
class OnGpu(unittest.TestCase):
    def backend(self, name, library):
        if not find_spec(library):
            self.skipTest(f"needs {library}")
        return load_backend(BUILT_IN[name].target)

    def check_kernels(self, name, library):
        backend = self.backend(name, library)
        ran = 0
        for case, fields in CASES.items():
            workload = tiny(**fields)
            phases = [
                phase.name
                for phase in PHASES.values()
                if not why_declined(backend, workload, DEVICE, phase)
            ]
            if phases:
                ran += 1
                with self.subTest(case):
                    samples_us = verified(name, workload, phases, str(DEVICE)).samples_us
                    self.assertEqual(len(samples_us), 3)
        self.assertGreaterEqual(ran, 5, f"{name} declined nearly every case")

    def test_torch(self):
        self.check_kernels("torch", "torch")

    @on_gpu
    def test_triton(self):
        self.check_kernels("triton", "triton")

    def test_fbgemm(self):
        self.check_kernels("fbgemm", "fbgemm_gpu")

    def test_fbgemm_nbit(self):
        self.check_kernels("fbgemm-nbit", "fbgemm_gpu")

    @on_gpu
    def test_triton_never_waits_for_the_device(self):
        workload = tiny(bag_size=40)
        backend = self.backend("triton", "triton")(workload, Tables(workload, DEVICE), DEVICE)
        batch = to_device(workload, draw_batches(workload)[0], DEVICE)
        backend.start_training()
        torch.cuda.set_sync_debug_mode("error")
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        output = backend.forward(batch)
        backend.backward(batch, output, output)
        self.assertEqual(output.device, DEVICE)

    @on_gpu
    def test_the_clock_waits_for_the_device(self):
        finished = torch.cuda.Event()
        sample = devices.clock_for(DEVICE, "cold").time(
            lambda: (cuda.spin(50_000_000), finished.record())
        )
        self.assertTrue(finished.query())
        self.assertIsNotNone(sample.host_us)

    def test_the_profile_finds_the_lookup(self):
        settings = Settings(str(DEVICE), cache="warm", time_s=0)
        bench = Bench(Job(tiny(), "torch", BUILT_IN["torch"].target, ("forward",), settings))
        bench.verify(("forward",), 0)
        profile = bench.profile(keep_events=False).profile
        self.assertIn(
            "lookup",
            [one.part for one in (profile.kernels if DEVICE.type == "cuda" else profile.operators)],
        )
