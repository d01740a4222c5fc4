import re
import socket
import tempfile
from pathlib import Path

import numpy as np
import pytest

import embbench
from embbench.launch.workers import WorkerError
from embbench.system import scratch
from embbench.system.privacy import scrub
from tests.support.fake_client import scripted
from tests.support.helpers import TINY, git

TORCH = ("--backend=torch", "--phase=forward")
SIDES = ("ab", "env:A=1", "env:A=2")


@pytest.fixture(autouse=True)
def quick_kernels(monkeypatch):
    scripted(monkeypatch, lambda call: 100 + call.process)


@pytest.mark.parametrize("name", ["sizes.json", "kernel.py", "notes", "pair/head.json"])
def test_a_file_that_embbench_did_not_write_is_never_replaced(cli, name):
    Path("pair").mkdir()
    Path(name).write_text("[[3, 4]]")
    assert cli("run", *TINY, "-o", name).is_refusal(name, "there already")
    assert cli("explain", *TINY, "--trace", name).is_refusal(name, "there already")
    for result in (embbench.describe("small"), embbench.run(batch_sizes=[1])):
        with pytest.raises(embbench.UserError, match="there already"):
            result.save(name)
    if name.startswith("pair"):
        assert cli(*SIDES, *TINY, "-o", "pair").is_refusal(name)
    assert Path(name).read_text() == "[[3, 4]]"


def test_a_report_is_replaced_unless_the_command_reads_it(cli):
    for _ in range(2):
        assert cli("run", *TINY, *TORCH, "-o", "pair/base.json").code == 0
    Path("link.json").symlink_to("pair/base.json")
    stored = Path("link.json").read_text()
    assert cli("run", "link.json", "-o", "pair/base.json").is_refusal("input")
    assert cli("dist", "link.json", "--nproc=2", "-o", "pair/base.json").is_refusal("input")
    assert cli(*SIDES, "pair/base.json", "-o", "pair").is_refusal("input")
    assert cli("explain", *TINY, "--trace=link.json").is_refusal("there already")
    assert cli("explain", *TINY, "--trace=x.json", "-o", "x.json").is_refusal("-o")
    assert Path("link.json").read_text() == stored


def test_dist_does_not_replace_the_report_that_holds_its_plan(cli):
    stored = (Path(__file__).parents[1] / "fixtures/report-v1-dist.json").read_text()
    Path("dist.json").write_text(stored)
    Path("workload.json").write_text(stored)
    result = cli("dist", "workload.json", "--nproc=2", "--plan=dist.json", "-o", "dist.json")
    assert result.is_refusal("input") and Path("dist.json").read_text() == stored


def test_the_command_in_a_summary_leaves_the_home_folder_to_the_shell(cli, monkeypatch, tmp_path):
    def fail(call):
        raise WorkerError("it broke")

    scripted(monkeypatch, fail)
    monkeypatch.setenv("HOME", str(home := tmp_path.parent))
    flags = (f"--backend={home}/k.py:f", "--phase=forward", "--format=markdown")
    result = cli("run", *TINY, *flags, "-o", tmp_path / "my report.json")
    assert str(home) not in result.out
    assert f"run ~/'{tmp_path.name}/my report.json' --backend ~/k.py:f " in result.out


@pytest.mark.parametrize("output_format", ["table", "markdown", "json", "csv"])
def test_a_sides_value_reaches_no_report_and_no_summary(cli, monkeypatch, output_format):
    def fail_with_the_value(call):
        raise WorkerError(f"cannot reach {call.interpreter.variables['STORE']}, not with made-up-1")

    scripted(monkeypatch, fail_with_the_value)
    sides = ("env:STORE=db://me:made-up-1@store/x", "env:STORE=made up too")
    result = cli("ab", *sides, *TINY, *TORCH, "-o", "pair", "--format", output_format)
    written = [path.read_text() for path in Path("pair").iterdir()]
    assert len(written) == 2 and "cannot reach" in result.out
    assert not re.search("made.up", "".join([*written, result.out, result.err]))


def test_names_and_data_are_stored_as_they_are(cli, monkeypatch):
    git("init", "-q")
    git("commit", "--allow-empty", "-m", "first")
    commit = git("rev-parse", "HEAD").strip()
    values = {"CACHE_KEY": commit, "SORT_KEY": "user_history", "A_KEY": "rowwise-adagrad"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    Path("user_history.csv").write_text("feature,rank0\nuser_history,3\nitem,4\n")
    assert cli("run", "user_history.csv", *TORCH, "-o", "r.json").code == 0
    stored = embbench.load_report("r.json")
    spec = stored.workloads["user_history"].spec
    found = stored.environment.git.commit, spec["feature_names"][0], spec["optimizer"]
    assert found == tuple(values.values())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("train.py.far-host.example.bob.log.INFO.20270102-063603.4711", "train"),
        ("train-node17-alice.log", "train-HOST-USER"),
        ("malice_node170.log", "malice_node170"),
        ("alice/node17.npz", "HOST"),
    ],
)
def test_no_host_or_user_reaches_a_report(cli, monkeypatch, file, name):
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.example")
    Path("alice").mkdir()
    if file.endswith(".npz"):
        np.savez(file, indices=np.arange(6), offsets=np.array([0, 2, 6]))
    else:
        Path(file).write_text("step=0 stride_per_key_per_rank=[[8, 4], [2, 16]]\n")
    assert list(cli("run", file, *TORCH, "-o", "r.json", "--format=json").json["workloads"]) == [
        name
    ]
    assert not re.search(r"\b(alice|bob|node17|far-host)\b", Path("r.json").read_text())
    assert cli("run", "r.json", *TORCH).code == 0


def test_an_unfinished_run_leaves_a_complete_report_alone(cli, monkeypatch):
    def interrupted(call):
        if call.process == 4:
            raise KeyboardInterrupt
        return 100

    command = ("run", *TINY, *TORCH, "-o", "out/r.json")
    cli(*command)
    Path("out/r.json").chmod(0o600)
    complete = Path("out/r.json").read_text()
    with monkeypatch.context() as patch:
        scripted(patch, interrupted)
        assert cli(*command).code == 130
    assert Path("out/r.json").read_text() == complete
    assert not embbench.load_report("out/r.json.incomplete").complete
    Path("out/.embbench-0123.4567.tmp").write_text("the draft of a killed run")
    cli(*command)
    assert [(path.name, path.stat().st_mode & 0o777) for path in Path("out").iterdir()] == [
        ("r.json", 0o600)
    ]


def test_only_the_folders_of_killed_runs_are_removed(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch.folder() as in_use:
        (tmp_path / f"{scratch.PREFIX}killed/cache").mkdir(parents=True)
        scratch.remove_abandoned()
        assert list(tmp_path.iterdir()) == [in_use]
    assert not list(tmp_path.iterdir())


def test_a_user_is_hidden_in_a_path_and_not_in_a_cases_id(monkeypatch):
    monkeypatch.setenv("LOGNAME", "torch")
    assert scrub("w/torch/step in /data/torch/x") == "w/torch/step in /data/USER/x"


@pytest.mark.parametrize("output_format", ["table", "markdown", "csv", "json"])
@pytest.mark.parametrize("name", ["::error::x", " ::stop-commands::x", "a ##[error]x"])
def test_a_name_is_no_command_to_a_ci_log(cli, monkeypatch, name, output_format):
    monkeypatch.setenv("COLUMNS", "40")
    result = cli("run", *TINY, *TORCH, "--name", name, "--format", output_format)
    assert result.code == 0
    assert not re.search(r"^\s*::|##\[", result.out + result.err, re.MULTILINE)
    if output_format == "json":
        assert list(result.json["workloads"]) == [name]


def test_a_name_is_no_command_when_python_prints_a_result():
    report = embbench.run(batch_sizes=[1], name="::error::x", backend=["torch"], processes=1)
    assert "\n\\::error::x" in repr(report) and "\n::" not in repr(report)


def test_a_new_folder_that_another_rank_takes_for_abandoned_is_made_again(tmp_path, monkeypatch):
    make, made = tempfile.mkdtemp, []

    def raced(prefix):
        made.append(make(prefix=prefix))
        if len(made) == 1:
            scratch.remove_abandoned()
        return made[-1]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "mkdtemp", raced)
    with scratch.folder() as folder:
        assert (len(made), list(tmp_path.iterdir())) == (2, [folder])
