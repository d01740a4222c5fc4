"""Real pairs of processes. No verdict here depends on how fast the machine is."""

import json
import sys

import pytest

from embbench.analysis.compare.stopping import design_pairs
from tests.support.helpers import TINY, git

BRIEF = (
    *TINY,
    "--processes=2",
    "--time=0.001",
    "--device=cpu",
    "--tolerance=10000",
    "--format=json",
    "-o",
    "out",
)
KERNEL = """
import built
from embbench.backends.torch.bag import TorchBag

class Mine(TorchBag):
    def forward(self, batch):
        return super().forward(batch) * {}
"""


@pytest.mark.needs_fbgemm
def test_backends_are_paired_and_the_saved_sides_judge_alike(cli, tmp_path):
    result = cli("ab", "backend:fbgemm", "backend:torch", *BRIEF)
    assert (result.code, result.json["paired"], list(result.cases)) == (
        0,
        True,
        ["torch/forward", "torch/backward", "torch/step"],
    )
    base, head = (
        json.loads((tmp_path / "out" / f"{side}.json").read_text()) for side in ("base", "head")
    )
    counts = [
        [list(map(len, case["samples_us"])) for case in side["cases"]] for side in (base, head)
    ]
    assert counts[0] == counts[1] and len(counts[0][0]) == 2
    again = cli("compare", "out/base.json", "out/head.json", "--tolerance=10000", "--format=json")
    assert again.json["cases"] == result.json["cases"]


def test_git_sides_run_their_own_code_and_leave_the_tree_alone(cli, tmp_path):
    git("init", "-q")
    for factor in (1, 2):
        (tmp_path / "kernel.py").write_text(KERNEL.format(factor))
        git("add", "kernel.py")
        git("commit", "-qm", f"times {factor}")
    (tmp_path / "kernel.py").write_text("uncommitted work")
    result = cli(
        "ab", "git:HEAD~1", "git:HEAD", *BRIEF, "--backend=kernel:Mine", "--build=touch built.py"
    )
    assert (result.code, {case["verdict"] for case in result.json["cases"]}) == (1, {"failed"})
    assert all(
        case["note"].startswith("head: wrong result") and case["base_us"]
        for case in result.json["cases"]
    )
    assert result.json["differences"][0]["what"] == "commit"
    (uncommitted,) = result.json["caveats"]
    assert (uncommitted["kind"], uncommitted["text"][:10]) == ("uncommitted-work", "git:HEAD: ")
    assert (git("status", "--porcelain"), len(git("worktree", "list").splitlines())) == (
        " M kernel.py\n?? out/\n",
        1,
    )
    assert cli("ab", "git:HEAD", "git:nowhere").is_refusal("git:nowhere", "no such commit")
    assert cli("ab", "git:HEAD", "git:HEAD", "--build=exit 7").is_refusal("--build", "7")
    unused = cli(
        "ab",
        "git:HEAD",
        f"python:{sys.executable}",
        *BRIEF,
        "--backend=torch",
        "--phase=forward",
        "-o",
        "u.json",
    )
    assert unused.is_refusal("no code of git:HEAD", "--backend")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("main HEAD", "not a side"),
        ("python:absent backend:torch", "python:absent"),
        ("git:a git:b", "repository"),
        ("backend:torch backend:fbgem", "'fbgemm'"),
        ("backend:torch backend:torch --build make", "--build"),
        ("backend:torch backend:torch --backend fbgemm", "--backend"),
    ],
)
def test_bad_sides(cli, arguments, words):
    assert cli("ab", *arguments.split()).is_refusal(words)


@pytest.mark.parametrize(
    ("pairs", "tasks", "per_server", "analyses"),
    [(3, 1, 1, [3]), (40, 1, 2, [10, 20, 40]), (40, 10, 1, [5, 10, 20, 40])],
)
def test_interim_analyses_are_fixed_and_need_five_servers(pairs, tasks, per_server, analyses):
    design = design_pairs(pairs, tasks, shares_a_server=False)
    assert (design.pairs_per_server, design.analyses) == (per_server, analyses)
