"""A card that cannot be used, from the machine's facts to what the commands say."""

import struct
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from embbench.commands import dist
from embbench.commands.options import MeasureOptions
from embbench.commands.run import select
from embbench.errors import UserError
from embbench.launch.ranks import Peers
from embbench.launch.workers import start_client
from embbench.system import cards, gpu_code, installation
from embbench.system.cards import Card
from embbench.system.installation import Installation, diagnose
from embbench.worker.clocks import devices
from embbench.worker.clocks.cuda import Monitor
from tests.support import simulated_gpu
from tests.support.fake_client import serve_in_process
from tests.support.helpers import TINY, tiny

BRIEF = (*TINY, "--processes=1", "--time=0.001")
CUDA_FBGEMM = {"fbgemm-gpu": "1.9.0"}
NO_DEVICE, NO_CODE = "torch finds no CUDA device", "torch has no code for this"
only_without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")


def nvidia(driver, capability):
    return Card("NVIDIA", "Card", driver, capability)


@pytest.fixture(autouse=True)
def nothing_hidden(monkeypatch):
    for maker in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{maker}_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """A card that only nvidia-smi knows of, in this process and in real workers."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Old Card, 550.54.15, 9.0'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


@only_without_a_gpu
@pytest.mark.parametrize(
    "command", [["run"], ["explain"], ["ab", "backend:fbgemm", "backend:torch"], ["selftest"]]
)
def test_the_cpu_is_not_measured_in_the_cards_place(cli, old_driver, monkeypatch, command):
    serve_in_process(monkeypatch)
    assert cli(*command).is_refusal("Old Card cannot be used", "--device cpu", "index for cu126")


@only_without_a_gpu
def test_the_users_own_choice_is_no_warning(old_driver, monkeypatch):
    assert devices.find_device("auto").unusable_gpu
    assert devices.find_device("cpu").unusable_gpu is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.find_device("auto").unusable_gpu is None


@only_without_a_gpu
def test_doctor_fails_and_names_the_build_for_the_driver(cli, old_driver):
    result = cli("doctor", "--format=json")
    assert result.code == 1
    assert "index for cu126" in result.json["problems"][0]["remedy"]


@only_without_a_gpu
def test_the_driver_that_torch_needs_is_named(old_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(UserError, match=r"needs driver 580 or newer, not 550\.54\.15"):
        devices.find_device("cuda")


@only_without_a_gpu
def test_device_files_give_a_card_away(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cards, "DEVICE_FILES", tmp_path)
    assert cards.find_card() is None
    for name, vendor in (("kfd", "AMD"), ("nvidia0", "NVIDIA")):
        (tmp_path / name).touch()
        assert cards.find_card().vendor == vendor


def test_a_card_that_torch_has_no_code_for_is_not_chosen(gpu, old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_100"])
    facts = devices.find_device("auto")
    assert facts.device == "cpu"
    assert "no code for sm_90" in facts.unusable_gpu


def test_rocm_is_recorded_and_judged_by_its_own_names(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    monkeypatch.setattr(simulated_gpu.CARD, "gcnArchName", "gfx942:xnack-", raising=False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942"])
    assert devices.find_device("cuda").versions["hip"] == "7.1.25424"
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a"])
    with pytest.raises(UserError, match="no code for gfx942"):
        devices.find_device("cuda")


def test_fbgemm_without_code_is_refused_unless_left_out(cli, gpu, tmp_path, monkeypatch):
    entries = b"".join(
        struct.pack("<H2xIQ12xI8xQ16x8x", 2, 64, 8, number, flags)
        for number, flags in ((80, 0x11), (100, 0x100011))
    )
    library = b"\x7fELF" + struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
    (tmp_path / "fbgemm_gpu").mkdir()
    (tmp_path / "fbgemm_gpu/__init__.py").touch()
    (tmp_path / "fbgemm_gpu/fbgemm_gpu_tbe_training_forward.so").write_bytes(library)
    monkeypatch.syspath_prepend(tmp_path)
    backends = ("--backend=fbgemm", "--backend=tests.support.simulated_gpu:Kernel")
    result = cli("run", *BRIEF, *backends, "--phase=forward", "--format=json")
    assert result.is_refusal("no code for sm_90, only for sm_80, sm_100a", "from source")
    assert cli("run", *BRIEF, backends[1], "--phase=forward").code == 0


@pytest.mark.parametrize(
    ("code", "runs_on", "not_on"),
    [
        ("sm_80", "sm_89", "sm_90"),
        ("sm_86", "sm_86", "sm_80"),
        ("sm_100a", "sm_100", "sm_103"),
        ("compute_90", "sm_120", "sm_89"),
    ],
)
def test_which_code_runs_where(code, runs_on, not_on):
    assert gpu_code.runs_on(code, runs_on)
    assert not gpu_code.runs_on(code, not_on)


@pytest.mark.parametrize(
    ("variant", "card", "why", "remedy"),
    [
        ("cpu", nvidia("580.1", "9.0"), NO_DEVICE, "install 'torch==2.14.*' 'fbgemm-gpu==1.9.*'"),
        ("cpu", nvidia("580.1", "7.5"), NO_DEVICE, "install 'torch==2.14.*'"),
        ("cpu", Card("AMD", "Card"), NO_DEVICE, "index for rocm"),
        ("cu130", Card("AMD", "Card"), NO_DEVICE, "index for rocm"),
        ("rocm7.1", Card("AMD", "Card"), NO_DEVICE, "render and video."),
        (
            "rocm7.1",
            Card("AMD", "Card"),
            NO_CODE,
            "from source for this card, or use --device cpu.",
        ),
        ("cu130", nvidia("550.1", "9.0"), NO_DEVICE, "index for cu126"),
        ("cu130", nvidia("570.1", "10.0"), NO_DEVICE, "driver 580 or newer."),
        ("cu126", nvidia("470.1", "8.0"), NO_DEVICE, "driver 580 or newer."),
        ("cu130", nvidia("580.1", "7.0"), NO_CODE, "index for cu126"),
        ("cu126", nvidia("580.1", "10.0"), NO_CODE, "'fbgemm-gpu==1.9.*'"),
        ("cu126", nvidia("550.1", "9.0"), NO_DEVICE, "inside a container."),
        ("cu130", nvidia(None, None), NO_DEVICE, "until nvidia-smi lists the card."),
    ],
)
def test_torchs_remedy_follows_the_card(variant, card, why, remedy):
    found = Installation("2.14.0", CUDA_FBGEMM, False, None, variant, card, why)
    assert diagnose(found).remedy.endswith(remedy)


@pytest.mark.parametrize(
    ("variant", "library", "facts", "remedy"),
    [
        ("rocm7.1", "libnvidia-ml.so.1", {}, "index for rocm7.1"),
        ("cu126", "libcudart.so.13", {}, "index for cu126"),
        ("cu130", "libnvidia-ml.so.1", {}, "LD_LIBRARY_PATH"),
        ("cu130", None, {"processor": "aarch64"}, "from source"),
        ("cu130", None, {"card": nvidia("580.1", "7.5")}, "TORCH_CUDA_ARCH_LIST=7.5"),
    ],
)
def test_fbgemms_remedy_is_never_the_wheel_that_failed(variant, library, facts, remedy):
    wheels, error = {}, "No module named 'fbgemm_gpu'"
    if library:
        wheels, error = CUDA_FBGEMM, f"{library}: cannot open shared object file"
    assert remedy in diagnose(Installation("2.14.0", wheels, True, error, variant, **facts)).remedy


@pytest.mark.parametrize(("index", "calls"), [("", 0), ("an-index", 2)])
def test_a_remedy_removes_nothing_until_the_index_is_named(monkeypatch, index, calls):
    monkeypatch.setattr(sys, "executable", "echo")
    found = Installation("2.14.0", {}, False, None, "cpu", Card("AMD", "Card"), NO_DEVICE)
    command = ["/bin/sh", "-c", diagnose(found).remedy]
    done = subprocess.run(command, env={"TORCH_INDEX_URL": index}, capture_output=True)
    assert len(done.stdout.splitlines()) == calls


def test_doctor_names_what_triton_lacks(cli, gpu, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(installation, "sysconfig", SimpleNamespace(get_path=lambda name: tmp_path))
    result = cli("doctor", "--format=json")
    problem = result.json["problems"][-1]
    assert (result.code, problem["kind"]) == (1, "no C compiler")
    assert problem["remedy"].endswith(f"install gcc python3.{sys.version_info.minor}-dev")


def test_two_ranks_on_one_gpu_are_told_what_to_do(gpu):
    tasks = select([tiny()], MeasureOptions())
    run = SimpleNamespace(tasks=tasks, sharding=SimpleNamespace(shard_owners=[[0], [1]]))
    advice = r"a GPU of its own, and torch sees 1 GPU\. Use --device cpu, or --nproc 1 --ranks 1$"
    with start_client(1) as client, pytest.raises(UserError, match=advice):
        dist._plan_rank(client, Peers(1, 2, range(2)), run)


def test_a_mig_instance_has_its_cards_clock(gpu, monkeypatch):
    def by_uuid(uuid):
        if uuid != "MIG-ab":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "instance"

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    parents = {"instance": "card"}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", parents.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda card, kind: {"card": 1400}[card])
    assert Monitor("ab").read() == (1400, ())
