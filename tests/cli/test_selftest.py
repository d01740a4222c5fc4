import json

import pytest
import torch

from tests.support.libraries import HAS_FBGEMM


def test_a_real_run_on_the_cpu(cli, tmp_path):
    done = cli("selftest", "--device", "cpu", "--format=json", "-o", "r.json")
    result = done.json
    statuses = {check["name"]: check["status"] for check in result["checks"]}
    assert (done.code, result["passed"]) == (0, True)
    with_fbgemm = "ok" if HAS_FBGEMM else "skipped"
    assert statuses == {
        "call time": "ok",
        "device time": "skipped",
        "fbgemm": with_fbgemm,
        "fbgemm-nbit": with_fbgemm,
        "triton": "skipped",
        "torch": "ok",
        "benchmark": "ok",
    }
    assert result["why_no_gpu"] == "--device cpu was given"
    report = json.loads((tmp_path / "r.json").read_text())
    timed = {case["backend"] for case in report["cases"] if case["status"] == "ok"}
    assert timed == ({"fbgemm", "fbgemm-nbit", "torch"} if HAS_FBGEMM else {"torch"})
    assert "How far from the limit" in cli("show", "r.json").out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_not_there(cli):
    assert cli("selftest", "--device=cuda:0").is_refusal("--device cuda:0")
