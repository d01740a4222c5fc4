"""From flags to report on a simulated GPU. The durations that went in must come back."""

import json
from dataclasses import replace

import pytest

from embbench.report.records import CONTROL, Git, GpuActivity
from tests.support import simulated_gpu
from tests.support.gpu_tensors import GB_PER_S
from tests.support.helpers import TINY
from tests.support.reports import case, report, saved
from tests.support.simulated_gpu import Kernel

KERNEL = f"{simulated_gpu.__name__}:"
BRIEF = (*TINY, "--time=0.001", "--format=json")
FORWARD = (*BRIEF, "--phase=forward")


def times(case):
    return case["median_us"], case["device_median_us"], case["host_median_us"]


def test_run_gives_call_device_and_host_time(cli, gpu):
    result = cli("run", *BRIEF, f"--backend={KERNEL}Kernel", "--processes=2", "-o", "r.json")
    environment, (forward, backward, step) = result.json["environment"], result.json["cases"]
    assert (result.code, environment["device"], environment["cache"]) == (0, "cuda:0", "cold")
    assert times(forward) == pytest.approx((310, 10, 300))
    assert times(backward) == pytest.approx((140, 40, 100))
    assert times(step) == pytest.approx((440, 50, 400))  # forward runs while backward is launched
    for one in (forward, backward, step):
        assert list(map(len, one["device_samples_us"])) == list(map(len, one["samples_us"]))
        assert one["gb_per_s"] == pytest.approx(one["bytes"]["total"] / times(one)[1] / 1000)
    assert gpu.flushes >= 2 * sum(len(samples) for samples in step["samples_us"])
    assert [note["kind"] for note in forward["caveats"]] == ["launch-bound"]
    (row,) = [line for line in cli("show", "r.json").out.splitlines() if " forward " in line]
    assert "310 us" in row and "10.0 us" in row


def test_a_backend_that_waits_has_no_device_time_and_says_so(cli, gpu):
    flags = (f"--backend={KERNEL}WaitsForTheDevice", "--processes=1", "-o", "r.json")
    (found,) = cli("run", *FORWARD, *flags).json["cases"]
    assert (found["median_us"], found["device_median_us"]) == (pytest.approx(310), None)
    assert found["gb_per_s"] == pytest.approx(found["bytes"]["total"] / 310 / 1000)
    assert "no-device-time" in [note["kind"] for note in found["caveats"]]
    assert cli("compare", "r.json", "r.json", "--metric=device").is_refusal("no case has a device")


def test_a_hiccup_of_the_host_is_not_taken_for_device_time(cli, gpu):
    gpu.hiccups_us = [0, 0, 0, 2000, 0, 0, 0, 0, 0, 2000] * 20
    flags = (f"--backend={KERNEL}Kernel", "--processes=1", "--time=0.05")
    (found,) = cli("run", *FORWARD, *flags).json["cases"]
    assert max(found["samples_us"][0]) > 2000
    assert set(found["device_samples_us"][0]) == {10}


@pytest.mark.parametrize(
    ("head", "metric", "verdict", "decided_by", "ratio"),
    [
        ("TwiceTheDeviceTime", "both", "slower", "device", 2),
        ("TwiceTheDeviceTime", "call", "unchanged", "call", 320 / 310),
        ("TwiceTheHostTime", "both", "slower", "call", 610 / 310),
        ("TwiceTheHostTime", "device", "unchanged", "device", 1),
        ("WaitsForTheDevice", "device", "inconclusive", "device", None),
    ],
)
def test_ab_judges_both_times(cli, gpu, head, metric, verdict, decided_by, ratio):
    sides = (f"backend:{KERNEL}Kernel", f"backend:{KERNEL}{head}")
    result = cli("ab", *sides, *FORWARD, "--processes=2", f"--metric={metric}")
    (found,) = result.json["cases"]
    assert (found["verdict"], found["metric"]) == (verdict, decided_by)
    assert found["ratio"] == pytest.approx(ratio)
    assert result.code == {"unchanged": 0, "slower": 1, "inconclusive": 3}[verdict]


def test_throttling_and_launch_bound_reach_a_comparison(cli, gpu):
    for name in ("base", "head"):
        gpu.is_throttled = name == "head"
        cli("run", *FORWARD, f"--backend={KERNEL}Kernel", "--processes=2", "-o", f"{name}.json")
    shown = cli("compare", "base.json", "head.json").out
    (throttled,) = [line for line in shown.splitlines() if "throttled (power cap)" in line]
    assert "forward, in head only: " in throttled and "launch-bound" in shown
    assert "forward (call)" in shown and "forward (device)" in shown


def test_running_out_of_memory(cli, gpu):
    result = cli("run", *BRIEF, f"--backend={KERNEL}RunsOutOfMemory", "--processes=1")
    assert [one["status"] for one in result.json["cases"]] == ["ok", "failed", "failed"]
    assert result.code == 1 and result.json["cases"][1]["reason"].startswith("ran out of memory")
    gpu.free_bytes = 10**9
    assert cli("run", "--features=1", "--rows=10000000").is_refusal("GPU memory", "--max-rows")


def test_explain_measures_its_limits_on_the_device(cli, gpu):
    result = cli("explain", "--details", *FORWARD, f"--backend={KERNEL}Kernel", "--processes=1")
    limits = result.json["limits"]
    assert limits["stream_gb_per_s"] == pytest.approx(GB_PER_S, rel=0.001)
    assert limits["random_row_gb_per_s"] == pytest.approx(GB_PER_S, rel=0.001)
    assert times(result.json["cases"][0]) == pytest.approx((310, 10, 300))


@pytest.mark.parametrize(
    ("metric", "steps"), [("both", {"call": 0, "device": 1}), ("call", {"call": 0})]
)
def test_history_follows_both_times(cli, tmp_path, metric, steps):
    for depth, device_us in enumerate([10] * 4 + [20] * 4):
        device = [[device_us + process / 100] * 3 for process in range(3)]
        timed = case([300 + one[0] for one in device], device_samples_us=device)
        saved(tmp_path / "h" / f"{depth}.json", report(timed, git=Git(f"{depth}", False, 0, depth)))
    found = json.loads(cli("history", "h", f"--metric={metric}", "--format=json").out)
    assert {one["metric"]: len(one["steps"]) for one in found["series"]} == steps
    assert "forward (device): slower at 4" in cli("history", "h").out


def test_device_time_is_refused_on_a_cpu_before_measuring(cli):
    sides = ("backend:torch", "backend:torch")
    assert cli("ab", *sides, *TINY, "--device=cpu", "--metric=device").is_refusal("needs a GPU")


def on_a_gpu(call_us, host_us, control_us, *, waits=False):
    processes = range(5)
    timed = case(
        [call_us * (1 + process / 1000) for process in processes],
        gpu_activity=[GpuActivity([host_us], [], [], []) for _ in processes],
        probes_us={"copy": [50.0] * 5, "python": [control_us] * 5, CONTROL: [control_us] * 5},
    )
    device_us = [[10.0] * len(samples) for samples in timed.samples_us]
    return replace(timed, device_samples_us=[] if waits else device_us)


@pytest.mark.parametrize(
    ("base_host_us", "head_host_us", "waits", "verdict"),
    [
        (50, 65, False, "slower"),
        (990, 1490, False, "inconclusive"),
        (990, 1090, False, "slower"),
        (50, 1490, False, "slower"),
        (990, 1490, True, "slower"),
    ],
    ids=["neither is launch-bound", "both are", "only base is", "only head is", "both wait"],
)
def test_a_slower_host_excuses_only_a_launch_bound_case(
    cli, tmp_path, base_host_us, head_host_us, waits, verdict
):
    saved(tmp_path / "base.json", report(on_a_gpu(1000, base_host_us, 100.0, waits=waits)))
    saved(tmp_path / "head.json", report(on_a_gpu(1500, head_host_us, 130.0, waits=waits)))
    result = cli("compare", "base.json", "head.json", "--metric=call", "--format=json")
    assert result.json["cases"][0]["verdict"] == verdict


def test_the_trackers_get_an_entry_for_each_clock(cli, gpu):
    cli("run", *FORWARD, f"--backend={KERNEL}Kernel", "--processes=1", "-o", "r.json")
    call, device = cli("show", "r.json", "--format=github-benchmark").json
    assert (call["value"], device["value"]) == pytest.approx((310, 10))
    assert device["name"] == f"{call['name']} (device)"
    bencher = cli("show", "r.json", "--format=bencher").json
    assert bencher[device["name"]]["latency"]["value"] == pytest.approx(10_000)
    assert list(cli("show", "r.json", "--format=bencher-v1").json) == list(bencher)


def test_the_hosts_wait_for_a_core_is_not_the_calls(cli, gpu):
    (case,) = cli("run", *FORWARD, f"--backend={KERNEL}LosesItsCore", "--format=json").json["cases"]
    assert (case["median_us"], case["device_median_us"]) == pytest.approx((310, 10), abs=1)


def test_a_uvm_cache_that_would_never_miss_is_refused(cli, gpu, monkeypatch):
    monkeypatch.setattr(Kernel, "placements", ("uvm-cached",))
    cached = (*FORWARD, f"--backend={KERNEL}Kernel", "--placement=uvm-cached", "--rows=5000")
    assert cli("run", *cached).is_refusal("no cache miss", "--cache-ratio 1")
    assert cli("run", *cached, "--cache-ratio=1").code == 0
