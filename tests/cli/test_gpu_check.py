import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


def test_a_rehearsal_needs_only_torch_and_numpy(tmp_path, monkeypatch):
    for name in ("click", "rich", "msgspec", "scipy", "pandas", "pytest"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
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
