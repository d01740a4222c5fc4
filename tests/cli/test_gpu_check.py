import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


def test_a_rehearsal_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, SCRIPT, "--device", "cpu", "-o", tmp_path / "r.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads((tmp_path / "r.json").read_text())
    assert "gpu-check, ok: the tests on cpu passed." in report["warnings"], done.stderr[-3000:]
    assert {case["backend"] for case in report["cases"] if case["status"] == "ok"} == {
        "fbgemm",
        "fbgemm-nbit",
        "torch",
    }
    assert report["limits"]["stream_gb_per_s"] > 0 and "How far from the limit" in done.stdout
