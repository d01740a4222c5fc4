import json
import re
from pathlib import Path

import pytest

import embbench
from embbench.analysis import findings
from embbench.analysis.estimates import Estimate
from embbench.analysis.findings import break_even, never_pays
from embbench.formats import TRACE_FORMAT
from embbench.report.records import (
    Deduplication,
    Share,
)
from embbench.worker import machine
from embbench.worker.profiler import CALL, REGION_PREFIX, attribute, part_of
from tests.support.fake_client import scripted, serve_in_process
from tests.support.helpers import QUICK, TINY


@pytest.mark.needs_fbgemm
def test_explain_end_to_end(cli, tmp_path):
    flags = (
        "--batch-sizes=30,20;2,0",
        "--rows=500",
        "--dim=8",
        "--bag-size=2",
        "--zipf=1.1",
        "--batches=1",
    )
    result = cli(
        "explain",
        *flags,
        "--processes=2",
        "--time=0.001",
        "--device=cpu",
        "--trace=t.json",
        "--details",
        "-o",
        "r.json",
    )
    report = cli("show", "r.json", "--format=json").json
    explanation, forward = report["explanation"], report["cases"][0]
    assert result.code == 0 and "How far from the limit" in result.out
    short = cli("show", "r.json")
    assert short.said.startswith(explanation["findings"][0])
    assert len(re.findall(r"(?m)^─", short.out)) == 3  # the costs, the times and VBE's worth
    assert len(short.out.splitlines()) <= 45
    for one in explanation["deduplication"]:
        assert one["ratio"] == pytest.approx(one["repeated_us"] / one["vbe_us"])
        assert one["low"] < one["ratio"] < one["high"]
    assert sorted(one["lookups"] for one in explanation["tables"]) == [4, 4, 100, 100]
    assert [one["repeated_lookups"] for one in explanation["deduplication"]] == [100 + 60] * 4
    operators = {
        name: [one["name"] for one in found["operators"]]
        for name, found in explanation["profiles"].items()
    }
    assert operators["custom/fbgemm/forward"][0] == "fbgemm::generate_vbe_metadata"
    # The thousands that it calls are charged to it. One that stands alone may still be listed.
    shares = explanation["profiles"]["custom/fbgemm/forward"]["operators"]
    assert sum(one["share"] for one in shares if one["name"] == "aten::mul") < 0.1
    for name, profile in explanation["profiles"].items():
        assert sum(profile["parts"].values()) == pytest.approx(1, abs=0.01)
        assert profile["parts"]["lookup" if name.endswith("forward") else "optimizer"] > 0
    for loads in (explanation["loads"]["by_feature"], explanation["loads"]["by_rank"]):
        assert sum(load["bytes"] for load in loads) + 8 == forward["bytes"]["total"]
    assert [load["lookups"] for load in explanation["loads"]["by_rank"]] == [64, 40]
    assert sum(one["lookups"] for one in explanation["loads"]["reuse"]) == 104
    assert (
        sum(one["rows"] for one in explanation["loads"]["reuse"]) * 32
        == forward["bytes"]["unique_weights"]
    )
    assert (
        explanation["padding"][0]["vbe_output_bytes"],
        explanation["padding"][0]["padded_output_bytes"],
    ) == (
        1664,
        3200,
    )
    assert report["limits"]["row_bytes"] == 32
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == set(operators)
    page = cli("show", "r.json", "--format=html").out
    assert page.count("<svg") == 1


def event(category, name, start, duration, tid=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start,
        "dur": duration,
        "tid": tid,
        "args": args,
    }


def test_nested_operators_are_charged_to_their_caller():
    profile = attribute(
        [
            event("cpu_op", "aten::groundwork", 0, 50),
            event("user_annotation", CALL, 100, 100),
            event("user_annotation", REGION_PREFIX + "layout", 100, 10),
            event("cpu_op", "aten::cat", 102, 4),
            event("cpu_op", "fbgemm::embedding_forward", 110, 80),
            event("cpu_op", "fbgemm::generate_vbe_metadata", 110, 60),
            event("cpu_op", "aten::mul", 115, 50),
        ]
    )
    assert profile.operators[:2] == [
        Share("fbgemm::generate_vbe_metadata", "metadata", 0.6),
        Share("fbgemm::embedding_forward", "lookup", 0.2),
    ]
    shares = {part: share for part, share in profile.parts.items() if share}
    assert shares == {"metadata": 0.6, "lookup": 0.2, "layout": 0.1, "host overhead": 0.1}


def test_gpu_kernels_belong_to_the_call_that_launched_them():
    profile = attribute(
        [
            event("cuda_runtime", "cudaLaunchKernel", 0, 1, correlation=1),
            event("kernel", "flush", 5, 90, tid=7, correlation=1),
            event("user_annotation", CALL, 100, 30),
            event("cuda_runtime", "cudaLaunchKernel", 105, 1, correlation=2),
            event("cuda_driver", "cuLaunchKernel", 110, 1, tid=2, correlation=3),
            event(
                "kernel",
                "void bounds_check_indices_kernel<long>(int)",
                120,
                10,
                tid=7,
                correlation=2,
            ),
            event("kernel", "pool", 140, 60, tid=7, correlation=3),
            event("gpu_user_annotation", CALL, 120, 80, tid=7),
        ]
    )
    assert profile.kernels == [
        Share("pool", "lookup", 0.6),
        Share("bounds_check_indices_kernel", "bounds check", 0.1),
    ]
    assert (profile.calls, profile.profiled_us, profile.parts["host overhead"]) == (1, 100, 0.3)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("void (anonymous namespace)::lxu_cache_lookup_kernel<long>(int)", "lookup"),
        ("void lru_cache_find_uncached_kernel<long>(int)", "lookup"),
        ("void linearize_cache_indices_kernel<long>(int)", "lookup"),
        ("fbgemm::lfu_cache_populate", "lookup"),
        ("void linearize_index_kernel<long>(int)", "metadata"),
        ("void split_embedding_codegen_grad_indice_weights_vbe_kernel<float>(int)", "optimizer"),
        ("pool_short", "lookup"),
        ("sum_chunks", "optimizer"),
        ("update_long", "optimizer"),
        ("transpose", "metadata"),
        ("find_runs", "metadata"),
        ("aten::transpose", "other"),
        ("aten::sum_to_size", "other"),
    ],
)
def test_a_kernels_name_gives_its_part(name, part):
    assert part_of(name) == part


def test_a_gpu_trace_without_kernels_is_no_profile(cli, gpu):
    flags = (
        "--backend=tests.support.simulated_gpu:Kernel",
        "--phase=forward",
        "--processes=1",
        "--details",
    )
    report = cli("explain", *TINY, *flags, "--time=0.001", "--format=json").json
    assert report["cases"][0]["status"] == "ok" and report["explanation"]["profiles"] == {}
    (note,) = [note for note in report["caveats"] if note["kind"] == "not-profiled"]
    assert "no GPU kernels" in note["text"]


def test_a_trace_that_could_not_be_made_is_an_error_and_replaces_none(cli, gpu, tmp_path):
    (trace := tmp_path / "t.json").write_text(earlier := json.dumps({"format": TRACE_FORMAT}))
    flags = ("--backend=tests.support.simulated_gpu:Kernel", "--phase=forward", "--processes=1")
    result = cli("explain", *TINY, *flags, "--time=0.001", "--trace=t.json")
    assert result.code == 2 and "no case was profiled" in result.err
    assert trace.read_text() == earlier


def test_a_models_vbe_verdict_counts_its_calls():
    def call(name, vbe_us, repeated_us):
        ratio = repeated_us / vbe_us
        times = (vbe_us, repeated_us, ratio, ratio * 0.9, ratio * 1.1)
        return Deduplication(name, "torch", "step", *times, 1, 8, 8.0, 2.0, True, "")

    calls = [call("user", 100, 600), call("plain", 900, 900), call("item", 900, 100)]
    assert list(findings.does_vbe_pay(calls, ())) == [
        "torch step: VBE pays in 1 of 3 calls; cannot tell whether VBE pays in 1 of 3 calls "
        "(more --processes may); VBE does not pay in 1 of 3 calls."
    ]
    (sentence,) = findings.does_vbe_pay(calls[:1], ["torch"])
    assert sentence.startswith("torch step: VBE pays on this CPU, at 6.00x the speed")


def test_the_ratio_is_the_quotient_of_its_times_despite_slow_processes(cli, monkeypatch):
    def time_us(call):
        return [10, 20, 500][call.process] * (2 + call.process / 100) ** (
            call.backend == "repeated"
        )

    scripted(monkeypatch, time_us)
    result = cli("explain", *TINY, "--backend=torch", "--processes=3", "--format=json")
    (found,) = result.json["explanation"]["deduplication"]
    assert found["repeated_us"] / found["vbe_us"] == pytest.approx(found["ratio"])
    assert 1.9 < found["low"] < found["ratio"] == pytest.approx(2.01, abs=0.001)


def test_a_break_even_has_an_interval_or_is_not_given():
    def at(spread, **ratios):
        lookups = {"none": 1000, "real": 500, "all": 10}
        return {
            lookups[name]: Estimate(ratio, ratio / spread, ratio * spread)
            for name, ratio in ratios.items()
        }

    tie, low, high = break_even(at(1.05, none=0.5, real=1 / 1.49, all=2), 1000)
    assert tie == pytest.approx(1000 / (10 + 490 * 0.5 / 0.99)) and 3 < low < tie < high < 5
    within_the_noise = at(1.2, none=0.5, real=0.8, all=1.02)
    assert break_even(within_the_noise, 1000) is None and not never_pays(within_the_noise)
    assert never_pays(at(1.05, none=0.2, real=0.3, all=0.9))
    assert not never_pays(at(1.2, none=0.2, real=0.3, all=0.9))


@pytest.mark.needs_fbgemm
def test_only_what_was_asked_for_is_measured_and_it_fits_a_screen(cli, monkeypatch):
    script = scripted(monkeypatch, lambda call: 100 * call.workload.tables * (1 + call.process))
    shape = ("--features=40", "--ranks=8", "--batch-size=2", "--batch-std=1", "--rows=9", "--dim=4")
    result = cli("explain", *shape, "--plan=round-robin", "--processes=2", "-o", "r.json")
    assert len((result.out + result.err).splitlines()) <= 50
    assert result.out.startswith("fbgemm step: ") and "(the top " in result.out
    report = embbench.load_report("r.json")
    assert not any("padded" in case_id for case_id in script.measured)
    of_vbe = {case_id: count for case_id, count in script.measured.items() if "/vbe/" in case_id}
    assert {case_id.rpartition("/")[2] for case_id in of_vbe} == {"step"}
    assert set(of_vbe.values()) == {2 * 2}  # for two backends, and without the extremes
    assert not (report.limits or report.explanation.profiles or report.explanation.loads)


@pytest.mark.parametrize(
    ("kernel", "where"),
    [
        ("WrongOnOneTable", "in a call of some of its tables"),
        ("WrongOnOtherSizes", "against repeated lookups"),
        ("WrongWhenProfiled", "under the profiler"),
        ("DeclinesOneTable", None),
    ],
)
def test_a_wrong_result_in_any_pass_fails_its_case(cli, monkeypatch, kernel, where):
    serve_in_process(monkeypatch)
    monkeypatch.setattr(machine, "_MOST_COPY_BYTES", 2**20)
    backend = f"--backend=tests.support.faulty:{kernel}"
    result = cli("explain", *TINY, *QUICK, backend, "--phase=forward", "--details", "--format=json")
    first, explanation = result.json["cases"][0], result.json["explanation"]
    if where is None:
        assert (result.code, first["status"]) == (0, "ok")
        return
    assert (result.code, first["status"], first["median_us"]) == (1, "failed", None)
    assert where in first["reason"]
    assert not (explanation["tables"] or explanation["deduplication"] or explanation["profiles"])


def test_a_crash_in_a_later_pass_fails_its_case(cli):
    Path("k.py").write_text(
        "import os, torch\n"
        "def pooled(weight, indices, offsets):\n"
        "    weight.shape[1] == 8 or os.abort()  # on a column shard\n"
        "    return torch.nn.functional.embedding_bag(indices, weight, offsets[:-1], mode='sum')\n"
    )
    result = cli(
        "explain", *TINY, *QUICK, "--backend=k.py:pooled", "--phase=forward", "--format=json"
    )
    (case,) = result.json["cases"]
    assert (result.code, case["status"]) == (1, "failed") and "SIGABRT" in case["reason"]
