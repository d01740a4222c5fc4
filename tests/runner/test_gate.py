"""A gate passes only what it has judged, and a caveat follows its number."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import embbench
from embbench.errors import UserError
from embbench.launch.workers import WorkerError, WorkerKilledError, WorkerTimeoutError
from tests.support.fake_client import scripted
from tests.support.helpers import TINY
from tests.support.reports import case, report, saved

AB = ("ab", "backend:k:Old", "backend:k:New", *TINY, "--phase=forward")
STEADY = [100, 101, 99, 100, 100.5]


@pytest.mark.parametrize(
    ("new_us", "flags", "code"),
    [
        ([100, 101, 99, 100], [], 0),
        ([101, 105, 102, 104], [], 0),  # may be 5% slower, but not 10%
        ([101, 105, 102, 104], ["--strict"], 3),
        ([80, 130, 90, 120], [], 3),
        ([200], [], 3),
        ([200, 201, 199, 200], [], 1),
    ],
)
def test_ab_and_its_stored_pair(cli, monkeypatch, new_us, flags, code):
    scripted(monkeypatch, lambda call: new_us[call.process] if call.backend == "k:New" else 100)
    assert cli(*AB, f"--processes={len(new_us)}", *flags, "-o", "pair").code == code
    assert cli("compare", "pair/base.json", "pair/head.json", *flags).code == code


def test_identical_code_passes_39_times_in_40(cli, monkeypatch):
    rng = np.random.default_rng(0)
    scripted(monkeypatch, lambda call: 100 * rng.lognormal(0, 0.06))
    tiny = {"batch_sizes": [1], "rows": 5, "phase": "forward"}
    passes = [embbench.ab("backend:k:Old", "backend:k:New", **tiny).passed for _ in range(40)]
    assert sum(passes) >= 39


@pytest.mark.parametrize(
    ("wrong", "verdict", "code"), [("k:Old", "fixed", 0), ("k:New", "failed", 1)]
)
def test_only_a_failure_in_head_fails(cli, monkeypatch, wrong, verdict, code):
    def time_us(call):
        if call.backend == wrong:
            raise WorkerError("wrong result")
        return 100

    scripted(monkeypatch, time_us)
    result = cli(*AB, "--format=json")
    assert (result.code, result.json["cases"][0]["verdict"]) == (code, verdict)


@pytest.mark.parametrize(
    ("side", "error", "failing_tries", "verdict"),
    [
        ("k:Old", WorkerKilledError, {0}, "slower"),
        ("k:Old", WorkerError, {0, 2, 4}, "slower"),
        ("k:Old", WorkerKilledError, {0, 1}, "fixed"),
        ("k:New", WorkerKilledError, {1}, "slower"),
        ("k:New", WorkerTimeoutError, {1}, "slower"),
        ("k:New", WorkerKilledError, {1, 4}, "failed"),
        ("k:New", WorkerError, {1}, "failed"),
    ],
)
def test_only_a_failure_that_repeats_is_the_commits(
    cli, monkeypatch, side, error, failing_tries, verdict
):
    tries = count()

    def time_us(call):
        if call.backend == side and next(tries) in failing_tries:
            raise error("it ended")
        return 300 if call.backend == "k:New" else 100

    scripted(monkeypatch, time_us)
    assert cli(*AB, "--format=json").json["cases"][0]["verdict"] == verdict


@pytest.mark.parametrize(("kills", "code"), [(1, 0), (2, 1)])
def test_a_run_replaces_a_worker_that_was_killed_once(cli, monkeypatch, kills, code):
    tries = count()

    def time_us(call):
        if next(tries) < kills:
            raise WorkerKilledError("it was killed")
        return 100

    scripted(monkeypatch, time_us)
    result = cli("run", *TINY, "--backend=k:K", "--phase=forward", "--format=json")
    assert (result.code, len(result.json["cases"][0]["samples_us"])) == (code, 0 if code else 5)


def test_a_base_that_the_machine_starves_is_not_fixed(cli, monkeypatch):
    def time_us(call):
        if call.backend == "k:Old":
            raise UserError("other processes kept the kernel's threads from their cores")
        return 100

    scripted(monkeypatch, time_us)
    assert cli(*AB).code == 2


@pytest.mark.parametrize(
    ("factors", "machine", "code"),
    [
        ([1.0] * 6, 1.0, 0),
        ([1.25] * 6, 1.0, 3),
        ([1.25, 1, 1, 1, 1, 1], 1.0, 3),
        ([1.14] * 6, 1.0, 3),
        ([1.14, 1, 1, 1, 1, 1], 1.0, 0),
        ([1.2, 1.6, 1.2, 1.5, 1.5, 1.5], 1.25, 0),  # head ran beside a neighbour
        ([1.5 / 1.2] * 6, 1 / 1.2, 1),  # base did
        ([1.25 / 1.2] * 6, 1 / 1.2, 3),
    ],
)
def test_separate_runs_that_look_slower_are_undecided(cli, factors, machine, code):
    for name, scales, control_us in (("base", [1] * 6, 100.0), ("my head", factors, 100 * machine)):
        probes = {"control": [control_us] * 5}
        cases = [
            case(np.array(STEADY) * scale, f"k{number}", probes_us=probes)
            for number, scale in enumerate(scales)
        ]
        saved(Path(f"{name}.json"), report(*cases))
    gate = cli("compare", "base.json", "my head.json", "--format=json").json["gate"]
    assert gate["exit_code"] == code
    assert gate["reason"].startswith({0: "No case was", 1: "Fails", 3: "Undecided"}[code])
    assert gate["reason"].endswith("embbench compare base.json 'my head.json' --confirm") == (
        code == 3
    )


def test_a_mistyped_base_is_not_fixed(cli):
    result = cli("ab", "backend:absent:K", "backend:torch", *TINY, "--format=markdown")
    assert result.code == 2 and "No module named 'absent'" in result.out


def test_separate_runs_say_what_they_cannot_see(cli, tmp_path):
    base = saved(tmp_path / "base.json", report(case(STEADY)))
    stopped = saved(tmp_path / "stopped.json", report(case(STEADY), complete=False))
    result = cli("compare", base, base)
    assert result.code == 0 and result.out.splitlines()[-1] == (
        "No case was shown slower. These runs could hide a slowdown of up to 21.4%."
    )
    assert cli("compare", base, stopped).code == cli("compare", stopped, base).code == 3


@pytest.mark.parametrize("output_format", ["table", "markdown", "csv", "json"])
@pytest.mark.needs_fbgemm
def test_the_note_on_fbgemms_cpu_vbe_follows_its_time(cli, monkeypatch, output_format):
    scripted(monkeypatch, lambda call: 100 + call.process)
    fbgemm = (*TINY, "--backend=fbgemm", "--phase=forward")
    for command in (
        ("run", *fbgemm, "-o", "runs/a.json"),
        ("ab", "env:A=1", "env:A=2", *fbgemm),
        ("compare", "runs/a.json", "runs/a.json"),
        ("history", "runs"),
    ):
        assert "metadata work" in cli(*command, "--format", output_format).out, command


def test_a_report_without_typed_notes_gets_them():
    stored = Path(__file__).parents[1] / "fixtures" / "report-v1.json"
    assert "caveats" not in json.loads(stored.read_text())
    for cases in (embbench.load_report(stored).cases, embbench.compare(stored, stored).cases):
        noted = {case.id for case in cases for note in case.caveats if note.kind == "cpu-vbe"}
        assert noted == {case.id for case in cases if "/fbgemm/" in case.id} != set()


@pytest.mark.needs_fbgemm
def test_a_case_of_today_without_notes_gets_none_when_it_is_opened(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 100 + call.process)
    unchecked = ("--backend=fbgemm", "--layout=padded", "--bounds-check-mode=none")
    cli("run", *TINY, *unchecked, "--phase=forward", "-o", "r.json")
    (case,) = embbench.load_report("r.json").cases
    assert (case.caveats, case.extra_work) == ([], [])


def test_unequal_work_is_said_in_a_sweep_and_between_sides(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 100 + call.process)
    torch = (*TINY, "--backend=torch", "--phase=forward")
    words = "unequal work: torch rounds its sums to fp16"
    sweeps = (["--sweep=weights_dtype=fp32,fp16"], ["--sweep=dim=8,16", "--weights-dtype=fp16"])
    assert [words in cli("run", *torch, *sweep).out for sweep in sweeps] == [True, False]
    sides = cli("ab", "set:weights_dtype=fp32", "set:weights_dtype=fp16", *torch, "--format=json")
    assert [note["kind"] for note in sides.json["caveats"]] == ["unequal-work"]


def test_more_threads_than_cores_are_refused(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 100)
    assert cli("run", *TINY, "--threads=4096").is_refusal("--threads 4096", "cores")


def test_each_side_has_its_own_build_caches(cli, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "shared")
    variables = {}

    def time_us(call):
        variables[call.backend] = call.interpreter.variables
        return 100

    scripted(monkeypatch, time_us)
    cli(*AB, "--processes=1")
    for name in ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
        folders = {side[name] for side in variables.values()}
        assert len(folders) == 2 and not any(Path(folder).exists() for folder in folders)


def test_a_cache_that_is_spelled_out_in_the_home_is_not_shared(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    (home / ".cache").mkdir(parents=True)
    (home / ".cache/kernel.so").write_text("stale")
    (home / "data").write_text("kept")
    binaries = {}

    def time_us(call):
        side_home = Path(call.interpreter.variables["HOME"])
        if not (binary := side_home / ".cache/kernel.so").exists():
            binary.parent.mkdir()
            binary.write_text(call.backend)
        binaries[call.backend] = binary.read_text(), (side_home / "data").read_text()
        return 100

    scripted(monkeypatch, time_us)
    cli(*AB, "--processes=1")
    assert len(binaries) == 2 and all(seen == (name, "kept") for name, seen in binaries.items())
    assert (home / "data").read_text() == "kept"


def test_ab_does_not_pass_on_the_other_cases_when_a_named_one_cannot_run(cli, monkeypatch):
    declined = [("k:Declines", "forward"), ("k:Declines", "step"), ("k:Runs", "step")]
    scripted(monkeypatch, lambda call: 100, declined)
    sides = ("ab", "set:seed=1", "set:seed=1", *TINY, "--backend=k:Runs")
    assert cli(*sides, "--backend=k:Declines").code == 0
    assert cli(*sides, "--backend=k:Declines", "--phase=forward").is_refusal("--backend k:Declines")
    assert cli(*sides, "--phase=forward", "--phase=step").is_refusal("--phase step", "neither side")
