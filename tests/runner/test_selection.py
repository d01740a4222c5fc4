"""--case, a suite's own keys, and the sides that set a variable or a field."""

import json

import pytest

from tests.support.fake_client import scripted
from tests.support.helpers import TINY

SUITE = """
backend = ["torch"]
phase = ["forward", "step"]
sweep = { dim = [8, 16] }
rows = 50

[[workloads]]
name = "a"

[[workloads]]
name = "b"
backend = "fbgemm"
phase = "backward"
sweep = []
"""


@pytest.fixture
def script(monkeypatch, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)

    def time_us(call):
        factor = float(call.interpreter.variables.get("FACTOR", 1))
        return call.workload.dim[0] * factor + call.process / 1000

    return scripted(monkeypatch, time_us)


def ids(result):
    return [case["id"] for case in result.json["cases"]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            [],
            "a[dim=8]/torch/forward a[dim=8]/torch/step a[dim=16]/torch/forward "
            "a[dim=16]/torch/step b/fbgemm/backward",
        ),
        (["--backend=torch", "--phase=step", "--dim=4"], "a/torch/step b/torch/step"),
        (["--phase=step", "--sweep=seed=1"], "a[seed=1]/torch/step b[seed=1]/fbgemm/step"),
        (["--case=a[dim=16]/*/s???", "--case=b/*"], "a[dim=16]/torch/step b/fbgemm/backward"),
    ],
)
@pytest.mark.needs_fbgemm
def test_a_suite_says_what_runs_unless_flags_do(cli, script, flags, expected):
    assert ids(cli("run", "suite.toml", *flags, "--format=json")) == expected.split()
    assert set(script.measured) == set(expected.split())


@pytest.mark.needs_fbgemm
def test_stored_reports_narrow_to_a_case(cli, script):
    cli("run", "suite.toml", "-o", "h/r.json")
    only = ("--case=b/*", "--format=json")
    assert list(cli("show", "h/r.json", *only).json["workloads"]) == ["b"]
    assert ids(cli("compare", "h", "h", *only)) == ["b/fbgemm/backward"]
    assert [one["id"] for one in cli("history", "h", *only).json["series"]] == ["b/fbgemm/backward"]
    for command in ("show h/r.json", "compare h h", "history h", "run suite.toml"):
        assert cli(*command.split(), "--case=c/*").is_refusal("--case", "'c/*' matches no case")


@pytest.mark.needs_fbgemm
def test_a_case_of_either_backend_side_brings_its_counterpart(cli, script):
    only = ("--case=*/fbgemm/step", "--format=json")
    measured = cli("ab", "backend:fbgemm", "backend:torch", *TINY, *only, "-o", "o")
    assert ids(measured) == ids(cli("compare", "o/base.json", "o/head.json", *only))
    assert set(script.measured) == {"custom/fbgemm/step", "custom/torch/step"}


@pytest.mark.parametrize(
    ("sides", "difference"),
    [(("env:FACTOR=1", "env:FACTOR=2"), "FACTOR"), (("set:dim=8", "set:dim=16"), "custom inputs")],
)
def test_a_variable_or_a_field_gets_a_verdict(cli, script, sides, difference):
    result = cli("ab", *sides, *TINY, "--backend=torch", "--format=json", "-o", "o")
    assert (result.code, {case["verdict"] for case in result.json["cases"]}) == (1, {"slower"})
    assert [found["what"] for found in result.json["differences"]] == [difference]
    mean = result.json["geometric_mean"]
    assert mean["low"] < mean["ratio"] == pytest.approx(2, rel=0.01) and mean["cases"] == 3
    assert cli("compare", "o/base.json", "o/head.json").code == 1


def test_a_variable_reaches_a_real_worker_and_a_secret_no_report(cli, tmp_path):
    sides = ("env:MY_TOKEN=first", "env:MY_TOKEN=other")
    cli("ab", *sides, *TINY, "--backend=faulty:Raises", "--phase=forward", "-o", "o")
    head = json.loads((tmp_path / "o" / "head.json").read_text())
    assert "with (secret)" in head["cases"][0]["reason"]
    assert head["pairing"]["label"] == "env:MY_TOKEN=(set)"


@pytest.mark.parametrize(
    ("side", "words"),
    [
        ("env:X", "NAME=VALUE"),
        ("set:dimm=8", "'dim'"),
        ("set:name=x", "name"),
        ("set:dim=x", "dim"),
    ],
)
def test_bad_sides(cli, side, words):
    assert cli("ab", side, "backend:torch").is_refusal(words)
