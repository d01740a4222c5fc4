"""Commits as sides: each runs its own code, and the gate leads to the commit."""

import json
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from embbench.system import worktree
from embbench.system.git import checked_out
from tests.support.fake_client import scripted
from tests.support.helpers import QUICK, TINY, git
from tests.support.processes import EMBBENCH, eventually, finish, marked, start

KERNEL = """
import mylib, vendored
from embbench.backends.torch.bag import TorchBag

class K(TorchBag):
    def forward(self, batch):
        raise RuntimeError(f"mylib {mylib.VERSION}, vendored {vendored.VERSION}")
"""
KERNEL_THAT_TELLS = """
import os, tempfile, fbgemm_gpu
from embbench.backends.torch.bag import TorchBag

class K(TorchBag):
    def forward(self, batch):
        folder = tempfile.gettempdir().split(os.sep)[-2]
        raise RuntimeError(f"|{os.getppid()} {folder} {getattr(fbgemm_gpu, 'COPY', 0)}|")
"""
# As an editable installation does it, with a finder and no entry on the path.
EDITABLE = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "mylib":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


def commit(message, **files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        git("add", name)
    git("commit", "-qm", message, "--allow-empty")
    return git("rev-parse", "HEAD").strip()


@pytest.fixture
def repository(cli, tmp_path, monkeypatch):
    git("init", "-q", "--initial-branch=main", "repository")
    monkeypatch.chdir("repository")
    return tmp_path / "repository"


def on_the_path(monkeypatch, *folders):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([*map(str, folders), os.environ["PYTHONPATH"]])
    )


def test_each_side_imports_its_own_library_and_submodule(cli, repository, tmp_path, monkeypatch):
    git("init", "-q", "third_party")
    for version in (1, 2):
        (repository / "third_party" / "vendored.py").write_text(f"VERSION = {version}")
        git("-C", "third_party", "add", ".")
        git("-C", "third_party", "commit", "-qm", "next")
        git("add", "third_party")
        commit("next", **{"k.py": KERNEL, "python/mylib/__init__.py": f"VERSION = {version}"})
    (site := tmp_path / "site").mkdir()
    library = repository / "python" / "mylib" / "__init__.py"
    (site / "sitecustomize.py").write_text(EDITABLE.format(str(library)))
    on_the_path(monkeypatch, site, repository / "third_party")
    cli(
        "ab", "git:HEAD~1", "git:HEAD", "--backend=k:K", *TINY, *QUICK, "--phase=forward", "-o", "o"
    )
    for side, version in (("base", 1), ("head", 2)):
        (case,) = json.loads((repository / "o" / f"{side}.json").read_text())["cases"]
        assert f"mylib {version}, vendored {version}" in case["reason"]
    assert len(git("worktree", "list").splitlines()) == 1


@pytest.mark.parametrize("where", ["uncommitted", "installed"])
def test_code_that_cannot_be_the_commits_is_refused(cli, repository, tmp_path, monkeypatch, where):
    library = {"python/mylib/__init__.py": "# first"} if where == "installed" else {}
    commit("first", **{"k.py": KERNEL, "vendored.py": ""}, **library)
    commit("second", **dict.fromkeys(library, "# second"))
    folder = tmp_path / "site" if where == "installed" else repository / "build"
    (folder / "mylib").mkdir(parents=True)
    (folder / "mylib" / "__init__.py").write_text("VERSION = 3")
    on_the_path(monkeypatch, folder)
    result = cli("ab", "git:HEAD~1", "git:HEAD", "--backend=k:K", *TINY, *QUICK)
    assert result.is_refusal("mylib", "--build")


LAZY_KERNEL = """
from embbench.backends.torch.bag import TorchBag

class K(TorchBag):
    def forward(self, batch):
        import mylib
        return super().forward(batch)
"""


def test_an_installed_copy_that_is_imported_late_gets_no_verdict(
    cli, repository, tmp_path, monkeypatch
):
    commit("first", **{"k.py": LAZY_KERNEL, "python/mylib/__init__.py": "# first"})
    commit("second", **{"python/mylib/__init__.py": "# second"})
    (tmp_path / "site" / "mylib").mkdir(parents=True)
    (tmp_path / "site" / "mylib" / "__init__.py").touch()
    on_the_path(monkeypatch, tmp_path / "site")
    result = cli("ab", "git:HEAD~1", "git:HEAD", "--backend=k:K", "--phase=forward", *TINY, *QUICK)
    assert result.code == 2 and "code of mylib differs" in result.said


@pytest.mark.parametrize(
    ("library", "changed", "is_refused"),
    [
        ("mylib/__init__.py", "csrc/kernel.cu", True),
        ("mylib.py", "python/mylib.py", True),
        ("mylib/__init__.py", "submodule", True),
        ("mylib/__init__.py", "examples/mylib.py", False),
        ("mylib/__init__.py", "README.md", False),
    ],
)
def test_an_installed_copy_is_refused_if_the_commits_can_change_it(
    cli, repository, tmp_path, monkeypatch, library, changed, is_refused
):
    commit("first", **{"k.py": "import mylib\n" + LAZY_KERNEL})
    if changed == "submodule":
        git("init", "-q", "vendor")
        (repository / "vendor" / library).parent.mkdir()
        for text in ("# one", "# two"):
            (repository / "vendor" / library).write_text(text)
            git("-C", "vendor", "add", ".")
            git("-C", "vendor", "commit", "-qm", "next")
            git("add", "vendor")
            commit("next")
    else:
        commit("next", **{f"python/{library}": ""})
        commit("next", **{changed: "# two"})
    (tmp_path / "site" / library).parent.mkdir(parents=True)
    (tmp_path / "site" / library).touch()
    on_the_path(monkeypatch, tmp_path / "site")
    result = cli("ab", "git:HEAD~1", "git:HEAD", "--backend=k:K", "--phase=forward", *TINY, *QUICK)
    assert result.is_refusal("code of mylib") if is_refused else "no interval" in result.said


@pytest.mark.needs_fbgemm
def test_sides_share_a_server_unless_a_commit_has_one_of_its_modules(cli, repository):
    commit("first", **{"k.py": KERNEL_THAT_TELLS})
    commit("second")
    commit("third", **{"fbgemm_gpu/__init__.py": "COPY = 1"})

    def told(base, head):
        cli("ab", base, head, "--backend=k:K", *TINY, *QUICK, "--phase=forward", "-o", "o")
        reports = [json.loads(Path("o", f"{side}.json").read_text()) for side in ("base", "head")]
        return [report["cases"][0]["reason"].split("|")[1].split() for report in reports]

    (base_server, base_folder, _), (head_server, head_folder, _) = told("git:HEAD~2", "git:HEAD~1")
    assert base_server == head_server
    assert base_folder != head_folder
    (base_server, _, base_has_copy), (head_server, _, head_has_copy) = told(
        "git:HEAD~1", "git:HEAD"
    )
    assert base_server != head_server
    assert (base_has_copy, head_has_copy) == ("0", "1")


def test_a_relative_path_is_the_commits_but_a_trace_is_the_users(cli, repository):
    kernel = LAZY_KERNEL.replace("import mylib", "raise RuntimeError(open('data').read())")
    commit("first", **{"k.py": kernel, "data": "of base"})
    commit("second", data="of head")
    np.savez("trace.npz", indices=[1, 2], offsets=[0, 2])
    flags = ("--backend=k:K", "--phase=forward", "-o", "o")
    cli("ab", "git:HEAD~1", "git:HEAD", "trace.npz", *flags, *QUICK)
    for side in ("base", "head"):
        found = json.loads((repository / "o" / f"{side}.json").read_text())
        assert f"of {side}" in found["cases"][0]["reason"]
        assert found["workloads"]["trace"]["spec"]["trace"] == "trace.npz"


def test_a_shared_library_of_the_working_tree_is_refused(cli, repository):
    shutil.copy(np.random._pcg64.__file__, repository / "libk.so")
    commit("first", **{"k.py": f"import ctypes; ctypes.CDLL('{repository}/libk.so'){LAZY_KERNEL}"})
    result = cli("ab", "git:HEAD", "git:HEAD", "--backend=k:K", *TINY, *QUICK)
    assert result.is_refusal("libk.so is loaded from the working tree")


def test_a_build_ends_when_ab_is_killed(repository):
    commit("first")
    build = f"touch {repository}/started; sleep 600"
    process = start(repository, *EMBBENCH, "ab", "git:HEAD", "git:HEAD", "--build", build)
    assert eventually((repository / "started").exists)
    process.send_signal(signal.SIGKILL)
    finish(process)
    assert eventually(lambda: not marked(repository), 20)
    with worktree.temporary("HEAD"):  # which clears away the one that was left
        assert len(git("worktree", "list").splitlines()) == 2


def test_what_a_build_leaves_running_ends_with_it(tmp_path):
    os.mkfifo(fifo := tmp_path / "held")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as held:
        worktree.build('trap "" TERM; exec 4>held; sleep 600 & kill 0', tmp_path, "git:HEAD", {})
        assert eventually(lambda: held.read() == b"", 20)  # None while a writer has it open


def test_gits_reason_is_passed_on(cli, repository, monkeypatch):
    commit("first")
    scripted(monkeypatch, lambda call: 100)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    assert "dubious ownership" in cli("run", *TINY, "-o", "r.json").said
    assert cli("ab", "git:HEAD", "git:HEAD").is_refusal("dubious ownership")


@pytest.fixture
def timed_by_commit(repository, monkeypatch):
    """Workers take the time in their checkout's file, times `machine[0]` outside a worktree."""
    machine = [1.0]

    def time_us(call):
        folder = call.interpreter.checkout
        time = float((folder or repository).joinpath("time_us").read_text())
        return time * (1 if folder else machine[0]) + call.process / 100

    return scripted(monkeypatch, time_us), machine


@pytest.mark.parametrize(
    ("head_us", "machine", "verdict", "code"), [(110, 1, "slower", 1), (100, 2, "unchanged", 0)]
)
def test_confirm_settles_what_reports_cannot(cli, timed_by_commit, head_us, machine, verdict, code):
    script, speed = timed_by_commit
    for name, time_us in (("base", 100), ("head", head_us)):
        commit(name, time_us=str(time_us))
        cli("run", *TINY, "--backend=torch", "-o", f"{name}.json")
        speed[0] = machine
    assert cli("compare", "base.json", "head.json").code != code
    script.measured.clear()
    result = cli("compare", "base.json", "head.json", "--confirm", "--case=*/step", "--format=json")
    (case,) = result.json["cases"]
    assert (result.code, case["verdict"], case["confirmed"]) == (code, verdict, True)
    assert list(script.measured) == ["custom/torch/step"]
    assert machine == 1 or "code is not what differs" in case["note"]


def test_confirm_finds_a_trace_beside_its_report(cli, timed_by_commit):
    np.savez("t.npz", indices=np.arange(6), offsets=np.array([0, 2, 6]))
    for name, time_us in (("base", "100"), ("head", "200")):
        commit(name, time_us=time_us)
        cli("run", "t.npz", "--backend=torch", "--phase=forward", "-o", f"nightly/{name}.json")
    Path("t.npz").rename("nightly/t.npz")
    result = cli("compare", "nightly/base.json", "nightly/head.json", "--confirm", "--format=json")
    assert (result.code, result.json["cases"][0]["confirmed"]) == (1, True)


def test_confirm_says_when_the_code_is_not_what_differs(cli, timed_by_commit, monkeypatch):
    _, speed = timed_by_commit
    commit("only", time_us="100")
    cli("run", *TINY, "--backend=torch", "-o", "base.json")
    speed[0] = 2
    cli("run", *TINY, "--backend=torch", "-o", "slow.json")
    monkeypatch.setenv("FBGEMM_SWITCH", "1")
    cli("run", *TINY, "--backend=torch", "-o", "switched.json")
    Path("time_us").write_text("101")
    cli("run", *TINY, "--backend=torch", "-o", "dirty.json")
    for head, code, words in [
        ("slow", 3, "no change of code explains it"),
        ("switched", 1, "not what differs (FBGEMM_SWITCH: none -> 1)"),
        ("dirty", 1, "uncommitted changes"),
    ]:
        result = cli("compare", "base.json", f"{head}.json", "--confirm")
        assert result.code == code and words in result.said
    assert cli("compare", "base.json", "slow.json", "--build=make").is_refusal("--confirm")


@pytest.mark.parametrize(("value", "words"), [("1", "(pairs)"), ("/a/path", "so this stands")])
def test_confirm_measures_under_the_reports_switches(cli, repository, monkeypatch, value, words):
    def time_us(call):
        folder = call.interpreter.checkout or repository
        is_on = "FBGEMM_NEW" in {*os.environ, *call.interpreter.variables}
        return (float((folder / "time_us").read_text()) if is_on else 100) + call.process / 100

    scripted(monkeypatch, time_us)
    monkeypatch.setenv("FBGEMM_NEW", value)
    for name, time in (("base", "100"), ("head", "300")):
        commit(name, time_us=time)
        cli("run", *TINY, "--backend=torch", "-o", f"{name}.json")
    monkeypatch.delenv("FBGEMM_NEW")
    result = cli("compare", "base.json", "head.json", "--confirm")
    assert result.code == 1 and words in result.said
    assert "measured with FBGEMM_NEW" in cli("params", "base.json").err


@pytest.mark.parametrize("switched", [("head",), ("base", "head"), ()])
def test_confirm_clears_a_doubt_only_in_the_reports_conditions(
    cli, timed_by_commit, monkeypatch, switched
):
    _, speed = timed_by_commit
    for name, speed[0] in (("base", 1), ("head", 1.12)):
        commit(name, time_us="100", side=name)
        with monkeypatch.context() as during_the_run:
            if name in switched:
                during_the_run.setenv("FBGEMM_NEW", "1" if len(switched) == 1 else "/a/path")
            cli("run", *TINY, "--backend=torch", "--phase=forward", "-o", f"{name}.json")
    (stored,) = cli("compare", "base.json", "head.json", "--format=json").json["cases"]
    assert stored["verdict"] == "inconclusive"
    assert cli("compare", "base.json", "head.json", "--confirm").code == (3 if switched else 0)


def test_one_commit_does_not_clear_a_plug_in_that_it_may_not_hold(cli, timed_by_commit):
    _, speed = timed_by_commit
    commit("only", time_us="100")
    for name, speed[0] in (("base", 1), ("head", 3)):
        cli("run", *TINY, "--backend=k:K", "-o", f"{name}.json")
    result = cli("compare", "base.json", "head.json", "--confirm")
    assert result.code == 1 and "not committed here" in result.said


def test_git_bisect_finds_the_commit_past_a_broken_one(cli, timed_by_commit, tmp_path):
    commits = [commit("next", time_us=time) for time in ("100", "broken", "101", "130", "131")]
    git("bisect", "start", commits[-1], commits[0])
    sides = (f"git:{commits[0]}", "git:HEAD", "--bisect", "--case=*/torch/forward", *TINY)
    codes = {}
    for sha in commits[1:4]:
        git("checkout", "-q", sha)
        codes[sha] = cli("ab", *sides, "-o", "../out").code
        (tmp_path / sha).write_text(str(codes[sha]))
    assert list(codes.values()) == [125, 0, 1]
    git("checkout", "-q", commits[1])
    # git is given the same exit codes, without a new Python for each of its steps.
    command = ["git", "bisect", "run", "sh", "-c", "exit $(cat ../$(git rev-parse HEAD))"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert f"{commits[3]} is the first bad commit" in done.stdout, done.stderr
    assert f"git bisect skip {commits[1]}" in git("bisect", "log")


def test_bisect_never_blames_a_commit_for_an_error(cli, repository):
    commit("first")
    assert cli("ab", "git:HEAD", "git:HEAD", "--bisect", "--build=exit 1").code == 125
    assert cli("ab", "git:HEAD", "git:HEAD", "--bisect", "--proceses=3").code == 125


@pytest.mark.parametrize("knows_parents", ["the reports", "the repository"])
def test_history_leaves_out_a_branch(cli, timed_by_commit, tmp_path, monkeypatch, knows_parents):
    def measure(name, time_us):
        sha = commit(name, time_us=time_us)
        cli(
            "run",
            *TINY,
            "--backend=torch",
            "--phase=forward",
            "-o",
            tmp_path / "h" / f"{name}.json",
        )
        return sha

    if knows_parents == "the repository":
        monkeypatch.setattr(
            "embbench.runner.planning.checked_out",
            lambda folder: replace(checked_out(folder), first_parents=()),
        )
    main = [measure("m1", "300")]
    git("checkout", "-qb", "pull-request")
    branch = measure("p1", "900")
    git("checkout", "-q", "main")
    main += [measure("m2", "300"), measure("m3", "300")]
    if knows_parents == "the reports":
        monkeypatch.chdir(tmp_path)
    found = cli("history", tmp_path / "h", "--format=json").json
    (series,) = found["series"]
    assert ([point["commit"] for point in series["points"]], series["steps"]) == (main, [])
    assert branch[:8] in found["warnings"][0]


@pytest.mark.parametrize(
    ("base", "head", "code", "words"),
    [
        ("from faulty import SlightlyOff as K", None, 0, "head fixed"),
        (None, "from faulty import", 1, "SyntaxError"),
        ("", None, 0, "head fixed"),
    ],
    ids=["mends", "breaks", "adds"],
)
def test_a_pull_request_that_mends_breaks_or_adds_the_kernel(
    cli, repository, monkeypatch, base, head, code, words
):
    right = "from embbench.backends.torch.bag import TorchBag as K"
    commit("base", **({} if base == "" else {"k.py": base or right}))
    commit("head", **{"k.py": head or right})
    on_the_path(monkeypatch, repository)  # as an editable installation puts it
    flags = ("--backend=k:K", "--phase=forward", "--format=markdown")
    result = cli("ab", "git:HEAD~1", "git:HEAD", *flags, *TINY, *QUICK)
    assert result.code == code and words in result.said
