"""scripts/setup in a copy of the checkout, with stand-ins for nvidia-smi, uname and Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """
case "$2" in
  venv) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip" ;;
  pip) shift 3; echo "$*" >>"$PIP_CALLS"; [ -z "${PIP_FAILS:-}" ] ;;
esac
"""
NVIDIA_SMI = """
[ -n "$DRIVER" ] || exit 9
case "$1" in
  -L) echo "GPU 0: Card"; echo "GPU 1: Card" ;;
  *driver_version) echo "$DRIVER"; echo "$DRIVER" ;;
  *compute_cap) echo "$CAPABILITY"; echo "$CAPABILITY" ;;
esac
"""
STAND_INS = {"python3": PYTHON, "nvidia-smi": NVIDIA_SMI, "uname": 'echo "$PROCESSOR"'}


@pytest.fixture
def set_up(tmp_path):
    for folder in ("scripts", "bin"):
        (tmp_path / folder).mkdir()
    for name in ("scripts/setup", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name, text in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(driver="", capability="", processor="x86_64", code=0, **variables):
        calls = tmp_path / "calls"
        calls.write_text("")
        variables |= {"DRIVER": driver, "CAPABILITY": capability, "PROCESSOR": processor}
        variables |= {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PIP_CALLS": str(calls)}
        done = subprocess.run(
            [tmp_path / "scripts/setup"], env=variables, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (code, ""), done.stderr
        return calls.read_text().splitlines(), done.stderr

    return run


def test_without_a_gpu_it_installs_the_cpu_build_once(set_up):
    calls, said = set_up(TORCH_INDEX_URL="an-index")
    assert (calls, len(said.splitlines())) == (["--editable .[cpu]"], 1)
    assert set_up() == ([], "")


@pytest.mark.parametrize(
    ("machine", "extra", "reason"),
    [
        (("580.65.06", "9.0"), "cuda", "driver 580.65.06"),
        (("590.1", "8.9"), "cuda", "torch and FBGEMM for CUDA 13"),
        (("580.1", "[N/A]"), "cuda", "capability unknown"),
        (("580.1", "7.5"), "cuda-torch", "no code for sm_75"),
        (("580.1", "12.0"), "cuda-torch", "no code for sm_120"),
        (("580.1", "9.0", "aarch64"), "cuda-torch", "x86-64 only"),
        (("550.54.15", "9.0"), "cpu", "index for cu126"),
        (("580.1", "7.0"), "cpu", "index for cu126"),
        (("570.1", "10.0"), "cpu", "Install driver 580"),
        (("470.1", "not a valid field"), "cpu", "Install driver 580"),
        (("580.1", "3.7"), "cpu", "no torch has code"),
    ],
)
def test_the_wheel_suits_the_machine(set_up, machine, extra, reason):
    calls, said = set_up(*machine)
    assert calls == [f"--editable .[{extra}]"]
    assert reason in said


def test_an_older_driver_takes_its_builds_from_the_index_even_after_a_failure(set_up):
    set_up("550.1", "8.0", code=2, TORCH_INDEX_URL="mistyped", PIP_FAILS="1")
    calls, _ = set_up("550.1", "8.0", TORCH_INDEX_URL="an-index")
    assert calls == ["--index-url an-index fbgemm-gpu==1.9.* torch==2.14.*", "--editable .[cuda]"]
