import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


def test_a_real_run_on_the_cpu_through_the_script(cli, tmp_path):
    command = [sys.executable, SCRIPT, "--device", "cpu", "--format=json", "-o", "r.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    statuses = {check["name"]: check["status"] for check in result["checks"]}
    is_timer_right = statuses.pop("call time") == "ok"  # which an overloaded machine can spoil
    assert (done.returncode, result["passed"]) == (0 if is_timer_right else 1, is_timer_right)
    assert statuses == {
        "device time": "skipped",
        "fbgemm": "ok",
        "fbgemm-nbit": "ok",
        "triton": "skipped",
        "torch": "ok",
        "benchmark": "ok",
    }
    assert result["why_no_gpu"] == "--device cpu was given"
    report = json.loads((tmp_path / "r.json").read_text())
    timed = {case["backend"] for case in report["cases"] if case["status"] == "ok"}
    assert timed == {"fbgemm", "fbgemm-nbit", "torch"}
    assert "How far from the limit" in cli("show", "r.json").out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_script_asks_for_a_gpu(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "--device cuda:0" in done.stderr


def test_a_mistyped_device(cli):
    assert cli("selftest", "--device=gpu").is_refusal("--device", "cuda:N")
