import pytest

from embbench.runner import readiness
from embbench.system.installation import Installation, diagnose
from tests.support.helpers import QUICK, TINY

CPU, CUDA = {"fbgemm-gpu-cpu": "1.8.0"}, {"fbgemm-gpu": "1.9.0"}
NO_FILE = (
    "OSError: Could not load this library: fbgemm_gpu_config.so "
    "({}: cannot open shared object file)"
)


@pytest.mark.parametrize(
    ("found", "kind", "remedy"),
    [
        (
            ("2.12.1", {}, False, "No module named 'fbgemm_gpu'"),
            "not installed",
            "install 'fbgemm-gpu-cpu==1.7.*'",
        ),
        (
            ("2.14.0", {}, True, "No module named 'fbgemm_gpu'"),
            "not installed",
            "install 'fbgemm-gpu==1.9.*'",
        ),
        (
            ("2.14.1", CPU, False, "OSError: undefined symbol"),
            "wrong torch pairing",
            "'fbgemm-gpu-cpu==1.9.*'",
        ),
        (
            ("2.15.0", CPU, False, "OSError: undefined symbol"),
            "wrong torch pairing",
            "'torch==2.14.*'",
        ),
        (
            ("2.14.1", CUDA, False, NO_FILE.format("libnvidia-ml.so.1")),
            "CUDA wheel without a driver",
            "-cpu==1.9",
        ),
        (
            ("2.13.0", CPU | CUDA, False, None),
            "both wheels at once",
            "uninstall -y fbgemm-gpu-cpu fbgemm-gpu &&",
        ),
        (
            ("2.13.0", CPU, False, NO_FILE.format("libtbb.so.12")),
            "missing shared library",
            "install libtbb12",
        ),
        (
            ("2.14.1", CUDA, True, NO_FILE.format("libnccl.so.2")),
            "missing shared library",
            "LD_LIBRARY_PATH",
        ),
        (("2.13.0", CPU, True, None), "CPU wheel on a GPU machine", "install 'fbgemm-gpu==1.8.*'"),
    ],
)
def test_each_trouble_has_its_remedy(found, kind, remedy):
    diagnosis = diagnose(Installation(*found))
    assert diagnosis.kind == kind
    assert remedy in diagnosis.remedy


def test_a_source_build_that_loads_is_left_alone():
    assert diagnose(Installation("2.15.0a0", {"fbgemm-gpu": "2026.12.1"}, True, None)) is None


@pytest.mark.needs_fbgemm
def test_doctor_on_a_sound_installation(cli):
    result = cli("doctor")
    assert (result.code, result.out.splitlines()[-1]) == (0, "Nothing to fix.")


def test_doctor_finds_the_library_that_torch_could_not_load(cli, tmp_path, monkeypatch):
    (tmp_path / "fbgemm_gpu.py").write_text(
        "import torch; torch.ops.load_library('/absent/libnvidia-ml.so.1')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = cli("doctor", "--format=json")
    assert (result.code, result.json["problems"][0]["kind"]) == (1, "CUDA wheel without a driver")


@pytest.mark.parametrize(
    "source",
    ["raise OSError('libtbb.so.12: cannot open shared object file')", "import os; os.abort()"],
)
def test_an_fbgemm_that_does_not_load_is_an_error_unless_left_out(
    cli, tmp_path, monkeypatch, source
):
    (tmp_path / "fbgemm_gpu.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = cli("run", *TINY, *QUICK)
    cause = "libtbb.so.12" if "libtbb" in source else "SIGABRT"
    assert result.is_refusal(cause, "--backend torch", "To fix it")
    assert cli("run", *TINY, *QUICK, "--backend=torch").code == 0


def test_run_goes_on_where_fbgemm_is_not_installed(cli, tmp_path, monkeypatch):
    absent = "raise ModuleNotFoundError(\"No module named 'fbgemm_gpu'\")"
    (tmp_path / "fbgemm_gpu.py").write_text(absent)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(readiness, "installed_wheels", dict)
    result = cli("run", *TINY, *QUICK, "--format=json")
    assert (result.code, result.json["caveats"][0]["kind"]) == (0, "not-installed")
