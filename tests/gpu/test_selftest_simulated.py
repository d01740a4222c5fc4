"""`selftest` on a simulated GPU: what is right passes, and each kind of fault fails it."""

import getpass
import json
from pathlib import Path

import pytest
import torch

from embbench.backends.protocol import decline, to_device
from embbench.backends.registry import BUILT_IN, BackendEntry
from embbench.backends.tables import Tables
from embbench.commands import selftest
from embbench.commands.selftest import edge_cases
from embbench.worker import machine
from embbench.worker.clocks.cuda import CudaClock
from embbench.worker.loading import load_backend
from embbench.workload.inputs import timed_batches
from tests.support import simulated_gpu
from tests.support.fake_client import InProcessWorker
from tests.support.gpu_tensors import CUDA, GB_PER_S
from tests.support.helpers import tiny
from tests.support.simulated_gpu import Kernel

SPIN_US, DELAY_US = 5_000_000 / simulated_gpu.CLOCK_MHZ, 2000
RIGHT = f"{simulated_gpu.__name__}:Kernel"
time_device = CudaClock.time_device


class DeclinesEverything(Kernel):
    @classmethod
    def unsupported(cls, workload, device, phase):
        return "no code for this card"


class Interpreted(Kernel):
    simulated = True


class WrongForOneCell(Kernel):
    def forward(self, batch):
        return super().forward(batch) + (self.workload.name == "one cell")


@pytest.fixture
def run(cli, gpu, monkeypatch):
    """Runs selftest with the given backends as the built-in ones, on a few small workloads."""
    monkeypatch.setattr(machine, "perf_counter_ns", lambda: gpu.seconds() * 1e9)
    monkeypatch.setattr(selftest, "timed_workloads", lambda scale: [tiny()])
    monkeypatch.setattr(selftest, "edge_cases", lambda: edge_cases()[:3])
    monkeypatch.setattr(Kernel, "forward_us", (3000, 10))  # so that a few calls fill the time
    monkeypatch.setattr(Kernel, "backward_us", (10_000, 40))

    def run_with(*flags, **targets):
        built_in = {name: BackendEntry(target, "") for name, target in targets.items()}
        monkeypatch.setattr(selftest, "BUILT_IN", built_in)
        return cli("selftest", "-o", "r.json", *flags)

    return run_with


def checks(result, status):
    return {one["name"]: one["detail"] for one in result.json["checks"] if one["status"] == status}


def test_the_known_durations_come_back(run):
    result = run("--format=json", right=RIGHT)
    assert result.code == 0
    assert list(checks(result, "ok")) == ["call time", "device time", "right", "benchmark"]
    readings = result.json["timer_readings"]
    assert [one["timer"] for one in readings] == ["call", "device"] * 2
    known_us = pytest.approx([SPIN_US, SPIN_US, DELAY_US + SPIN_US, SPIN_US], rel=0.001)
    assert [one["read_us"] for one in readings] == known_us
    assert [one["expected_us"] for one in readings] == known_us
    report = json.loads(Path("r.json").read_text())
    forward = report["cases"][0]
    assert (forward["median_us"], forward["device_median_us"]) == pytest.approx((3010, 10))
    assert report["limits"]["stream_gb_per_s"] == pytest.approx(GB_PER_S, rel=0.001)


def test_events_that_run_fast_fail_both_timers(run, monkeypatch):
    elapsed_time = simulated_gpu.Event.elapsed_time
    monkeypatch.setattr(
        simulated_gpu.Event, "elapsed_time", lambda start, end: 1.1 * elapsed_time(start, end)
    )
    result = run("--format=json", right=RIGHT)
    assert (result.code, list(checks(result, "failed"))) == (1, ["call time", "device time"])
    assert "selftest failed, call time" in Path("r.json").read_text()


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (
            lambda clock, call, hold_us: clock.time(call).elapsed_us,
            "measured 5.33 ms, and should be 3.33 ms",
        ),
        (lambda clock, call, hold_us: time_device(clock, call, hold_us=0), "measured nothing"),
    ],
    ids=["counts the delay", "never holds the stream"],
)
def test_a_broken_device_timer_fails(run, monkeypatch, broken, words):
    monkeypatch.setattr(CudaClock, "time_device", broken)
    result = run("--format=json", right=RIGHT)
    failed = checks(result, "failed")
    assert (result.code, list(failed)) == (1, ["device time"]) and words in failed["device time"]


@pytest.mark.parametrize("backend", ["DeclinesEverything", "Interpreted"])
def test_a_backend_that_ran_no_kernel_fails(run, backend):
    result = run("--format=json", idle=f"{__name__}:{backend}", right=RIGHT)
    failed = checks(result, "failed")
    assert (result.code, list(failed)) == (1, ["idle"]) and "ran no kernel" in failed["idle"]


def test_a_wrong_result_fails_and_only_then_is_the_worker_replaced(run, monkeypatch):
    workers, call = {}, InProcessWorker.call

    def recording_call(worker, function, *args, **kwargs):
        try:
            return call(worker, function, *args, **kwargs)
        finally:
            if "process" in kwargs:
                workers[args[0].workload.name] = worker.process

    monkeypatch.setattr(InProcessWorker, "call", recording_call)
    result = run("--format=json", wrong=f"{__name__}:WrongForOneCell")
    assert result.code == 1
    assert checks(result, "failed")["wrong"].startswith("one cell: wrong result")
    assert workers["one cell"] is not workers["one feature"] is workers["one rank"]


def test_a_broken_library_fails_and_a_missing_one_is_skipped(run, tmp_path, monkeypatch):
    library = Path.home() / "lib" / getpass.getuser() / "libbroken.so"
    (tmp_path / "broken.py").write_text(f"raise OSError('{library}: undefined symbol')")
    (tmp_path / "missing.py").write_text("raise ModuleNotFoundError(\"No module named 'triton'\")")
    monkeypatch.syspath_prepend(tmp_path)
    result = run(broken="broken:Backend", triton="missing:Backend", right=RIGHT)
    summary = " ".join(result.out[result.out.index("Summary of") :].split())  # unwrapped
    assert result.code == 1 and summary.endswith("FAILED on cuda:0.")
    assert "Simulated GPU" in summary and "driver 580.0" in summary
    assert "triton skipped: Triton is not installed" in summary
    assert "broken FAILED: it does not load" in summary and "OSError: libbroken.so" in summary
    assert "/" not in summary.replace("GB/s", "")


def test_without_a_gpu_or_a_backend_the_summary_says_so(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(idle=f"{__name__}:DeclinesEverything")
    assert result.code == 1 and "benchmark FAILED: no backend can run" in result.out
    assert "No GPU was tested: " in result.out
    assert run("--device=cuda", right=RIGHT).is_refusal("--device cuda")


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_edge_cases_reach_all_that_a_backend_declares(name, monkeypatch):
    backend = load_backend(BUILT_IN[name].target)
    if name.startswith("fbgemm"):
        monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda", raising=False)

    def first_taken(phase):
        for case in edge_cases():
            yield from [each for each in case if not decline(backend, each, CUDA, phase)][:1]

    for field in ("weights_dtype", "pooling", "placement"):
        reached = {getattr(workload, field) for workload in first_taken("forward")}
        assert reached == set(getattr(backend, f"{field}s"))
    trained = {workload.optimizer for workload in first_taken("backward")}
    assert trained == (set() if name == "fbgemm-nbit" else set(backend.optimizers))


def test_fbgemm_flushes_its_cache_once_for_each_backward(monkeypatch):
    workload, device, flushes = tiny(), torch.device("cpu"), []
    backend = load_backend(BUILT_IN["fbgemm"].target)(workload, Tables(workload, device), device)
    monkeypatch.setattr(backend._module, "flush", lambda: flushes.append(1))
    batch = to_device(workload, timed_batches(workload)[0], device)
    for steps in (1, 2):
        output = backend.forward(batch)
        backend.backward(batch, output, torch.ones_like(output))
        assert len(flushes) == steps - 1  # never in the timed call
        for table in (0, 1):
            backend.read_rows(table, torch.arange(3))
        assert len(flushes) == steps
