"""The order of CUDA calls, against a fake."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from embbench.errors import UserError
from embbench.runner.memory import check_fits
from embbench.worker.clocks import cuda, devices
from embbench.worker.sampling import Sampler
from embbench.workload.byte_counts import Need
from tests.support.helpers import tiny

CARD = SimpleNamespace(
    name="Card",
    total_memory=8 * 10**9,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    major=9,
    minor=0,
    uuid="ab",
)
DEVICE = torch.device("cuda", 1)


@pytest.fixture
def log(monkeypatch):
    calls, events = [], iter(["start", "end"])

    def event(enable_timing):
        assert enable_timing
        name = next(events)
        return SimpleNamespace(
            record=lambda stream: calls.append(f"record {name} on {stream}"),
            synchronize=lambda: calls.append(f"wait for {name}"),
            elapsed_time=lambda other: calls.append(f"read {name}") or 0.25,
        )

    def empty(*shape, dtype, device):
        return SimpleNamespace(
            zero_=lambda: calls.append(f"overwrite {shape[0] >> 20} MiB on {device}")
        )

    fakes = {
        "Event": event,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": lambda device: calls.append(f"select {device}"),
        "get_device_properties": lambda device: CARD,
        "mem_get_info": lambda device: (1544 * 10**6, CARD.total_memory),
        "synchronize": lambda device: calls.append(f"synchronize {device}"),
        "current_stream": lambda device: f"stream of {device}",
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(cuda, "perf_counter_ns", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    nvml = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-ab": "card"}.__getitem__,
        "nvmlDeviceGetClockInfo": lambda card, kind: 1400,
        "nvmlDeviceGetMaxClockInfo": lambda card, kind: 1980,
        "nvmlDeviceGetEnforcedPowerLimit": lambda card: 700_000,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetCurrentClocksEventReasons": lambda card: (
            pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwPowerCap
        ),
    }
    for name, fake in nvml.items():
        monkeypatch.setattr(pynvml, name, fake)
    return calls


def test_the_flush_comes_before_the_events_and_the_wait_after(log):
    sample = devices.clock_for(DEVICE, "cold").time(lambda: log.append("kernel"))
    assert log == [
        "overwrite 200 MiB on cuda:1",
        "synchronize cuda:1",
        "record start on stream of cuda:1",
        "kernel",
        "record end on stream of cuda:1",
        "wait for end",
        "synchronize cuda:1",
        "synchronize cuda:1",
        "read start",
    ]
    assert (sample.elapsed_us, sample.clock_mhz, sample.throttle_reasons) == (
        250,
        1400,
        ("power cap",),
    )


def test_warm_samples_are_not_flushed_and_throttled_ones_are_kept(log):
    clock = devices.clock_for(DEVICE, "warm")
    site = SimpleNamespace(batches=1, stopwatch=clock)
    sampler = Sampler(site, lambda *_: {"phase": clock.time(int)}, list, int)
    sampler.take(2)
    measurement = sampler.measurement("phase", None, None)
    assert not any(call.startswith("overwrite") for call in log)
    assert (measurement.samples_us, measurement.gpu_activity.throttled_samples) == (
        [250, 250],
        [0, 1],
    )
    assert len(measurement.gpu_activity.host_us) == 2


@pytest.fixture
def nvtx(log, monkeypatch):
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", log.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: log.append("pop"))
    monkeypatch.setattr(torch.cuda.nvtx, "range_start", lambda name: log.append(name) or 7)
    monkeypatch.setattr(torch.cuda.nvtx, "range_end", lambda handle: log.append(f"end {handle}"))
    return log


def test_nvtx_ranges_close_even_on_an_error(nvtx):
    clock = devices.clock_for(DEVICE, "warm")
    with pytest.raises(KeyError), clock.labelled("case"):
        clock.time(lambda: {}["absent"])
    assert (nvtx[0], nvtx[-2:]) == ("case", ["end 7", "pop"])


def test_the_call_range_holds_the_events_and_neither_the_flush_nor_a_probe(nvtx):
    clock = devices.clock_for(DEVICE, "cold")
    clock._probe = SimpleNamespace(copy_=nvtx.append), "probe"
    with clock.labelled("case"):
        clock.probes()
        clock.time(lambda: nvtx.append("kernel"))
    clock.time(lambda: nvtx.append("a check"))
    inside = nvtx[nvtx.index("embbench-call") + 1 : nvtx.index("end 7")]
    assert inside[:3] == [
        "record start on stream of cuda:1",
        "kernel",
        "record end on stream of cuda:1",
    ]
    assert nvtx.count("embbench-call") == 1 and {"probe", "a check"} <= set(nvtx) - set(inside)


def test_device_facts_and_the_free_memory_check(log):
    facts = devices.find_device("cuda:1")
    assert (log, facts.device) == (["select cuda:1"], "cuda:1")
    assert (facts.gpu.compute_capability, facts.gpu.driver, facts.gpu.power_limit_w) == (
        "9.0",
        "580.1",
        700,
    )
    check_fits(tiny(rows=10**6), [Need(7 * 10**7, 6 * 10**8)], gpu_free_bytes=facts.free_bytes)
    with pytest.raises(
        UserError, match=r"1.33 GB of GPU memory.*1.20 GB is free.*--max-rows 2000000"
    ):
        check_fits(tiny(rows=10**7), [Need(73 * 10**7, 6 * 10**8)], gpu_free_bytes=facts.free_bytes)
    with pytest.raises(UserError, match="sees 2 GPUs"):
        devices.find_device("cuda:2")


def test_without_nvml_there_is_still_a_time(log, monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    sample = cuda.CudaClock(DEVICE, cold=False).time(lambda: None)
    assert (sample.elapsed_us, sample.clock_mhz, cuda.describe(DEVICE).driver) == (250, None, None)
