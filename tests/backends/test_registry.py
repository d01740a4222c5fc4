from tests.support.helpers import QUICK, TINY


def test_a_backend_from_an_entry_point(cli, tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[embbench.backends]\nmine = faulty:SkipsUpdate\ntorch = faulty:Aborts\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    result = cli(
        "run",
        *TINY,
        *QUICK,
        "--backend=mine",
        "--backend=torch",
        "--phase=forward",
        "--format=json",
    )
    assert (result.code, list(result.cases)) == (0, ["mine/forward", "torch/forward"])
    assert "mine Installed" in cli("list").said


def test_a_backend_that_is_not_there(cli):
    assert cli("run", *TINY, *QUICK, "--backend=absent:Kernel").is_refusal(
        "No module named 'absent'"
    )
    assert cli("run", *TINY, *QUICK, "--backend=json:loads").is_refusal(
        "subclass of embbench.Backend"
    )


DECLARING = """
from embbench.backends.torch.bag import TorchBag

class Sorts(TorchBag):
    @classmethod
    def extra_work(cls, workload, device, phase):
        return {"sort": "sorts its indices"}

    @classmethod
    def caveats(cls, workload, device):
        return {"untuned": "Its tiles are not tuned."}

class Greedy(TorchBag):
    @classmethod
    def scratch_bytes(cls, workload, device, trains):
        return 10**15
"""


def test_a_plug_in_declares_its_notes_and_memory(cli, tmp_path):
    (tmp_path / "mine.py").write_text(DECLARING)
    run = ("run", *TINY, *QUICK, "--phase=forward")
    out = " ".join(cli(*run, "--backend=mine:Sorts", "--backend=torch").out.split())
    assert "unequal work: mine:Sorts sorts its indices" in out
    assert "Its tiles are not tuned." in out
    assert cli(*run, "--backend=mine:Greedy").is_refusal("of memory")


def test_broken_plug_ins_are_named_and_the_rest_goes_on(cli, tmp_path, monkeypatch):
    (tmp_path / "exits.py").write_text("import sys; sys.exit(3)")
    (tmp_path / "crashes.py").write_text("import os; os.abort()")
    broken = {
        "absent": ("absent:K", "No module named 'absent'"),
        "exits": ("exits:K", "sys.exit(3)"),
        "crashes": ("crashes:K", "SIGABRT"),
        "classless": ("json", "must be module:name"),
        "function": ("json:loads", "a kernel is a subclass"),
    }
    lines = "".join(f"{name} = {target}\n" for name, (target, _) in broken.items())
    for package, text in {"mine": lines, "garbled": "no equals sign\n"}.items():
        (info := tmp_path / f"{package}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[embbench.backends]\n{text}")
    monkeypatch.syspath_prepend(tmp_path)
    errors = cli("doctor", "--format=json").json["backends"]
    assert errors["torch"] is None and "module:name" in errors["garbled"]
    assert all(words in errors[name] for name, (_, words) in broken.items())
    assert "garbled Installed, but" in cli("list").said
    backends = ("--backend=function", "--backend=torch")
    result = cli("run", *TINY, *QUICK, *backends, "--phase=forward", "--format=json")
    assert [case["status"] for case in result.json["cases"]] == ["failed", "ok"]
