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
    assert "mine: Installed" in cli("list").out


def test_a_backend_that_is_not_there(cli):
    assert cli("run", *TINY, *QUICK, "--backend=absent:Kernel").is_refusal(
        "No module named 'absent'"
    )
    assert cli("run", *TINY, *QUICK, "--backend=json:loads").is_refusal(
        "subclass of embbench.Backend"
    )
