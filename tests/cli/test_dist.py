"""Real gloo ranks on loopback."""

import json
import socket
import sys

import pytest

from embbench.runner.ranks import RankOutcome, blame
from tests.support.processes import EMBBENCH, eventually, finish, marked, start

BRIEF = (
    "--rows=50",
    "--bag-size=3",
    "--time=0.001",
    "--device=cpu",
    "--format=json",
    "-o",
    "r.json",
)
SKEWED = ("--batch-sizes=9,9;1,1;8,8;1,1", "--dim=8")


def dist(folder, *flags, processes=1):
    return finish(
        start(folder, *EMBBENCH, "dist", "--nproc=2", f"--processes={processes}", *BRIEF, *flags)
    )


def test_two_ranks_write_one_ordinary_report(cli, tmp_path):
    shape = (
        "--features=4",
        "--ranks=2",
        "--batch-size=5",
        "--batch-std=3",
        "--redraw",
        "--feature-tables=0,0,1,2",
    )
    result = dist(
        tmp_path,
        *shape,
        "--dim=8,4,16",
        "--plan=column-wise",
        "--backend=fbgemm",
        "--backend=faulty:WrongOnRankOne",
        "--backend=wrong_kernels:CachesByAddress",
        processes=2,
    )
    assert (result.code, result.json["complete"]) == (1, True), result.err
    assert "wrong result" in result.cases["faulty:WrongOnRankOne/forward"]["reason"]
    assert "work is reused" in result.cases["wrong_kernels:CachesByAddress/forward"]["reason"]
    for case in (result.cases[f"fbgemm/{phase}"] for phase in ("forward", "backward", "step")):
        assert [len(process) for process in case["ranks"]] == [2, 2]
        assert case["median_us"] >= min(
            rank["exchange_us"] for process in case["ranks"] for rank in process
        )
    assert list(map(len, result.json["sharding"]["shard_owners"])) == [2, 1, 2]
    assert "fbgemm step: " in cli("show", "r.json").out
    assert "Time by rank" in cli("show", "r.json", "--format=html").out
    assert cli("compare", "r.json", "r.json", "--format=json").cases["fbgemm/forward"]["ratio"] == 1
    assert "2 real ranks" in cli("history", ".").out
    assert "Warning" not in result.err and "Traceback" not in result.err


def test_two_agents_as_two_nodes_where_one_rank_has_no_tables_and_the_other_no_samples(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    job = (
        "-m",
        "embbench",
        "dist",
        "--batch-sizes=0,3;0,2",
        "--feature-tables=0,0",
        "--layout=padded",
        "--processes=1",
    )
    backends = ("--backend=torch", "--backend=fbgemm-nbit")
    nodes = [
        start(
            tmp_path,
            *torchrun,
            f"--node-rank={n}",
            *job,
            *backends,
            *BRIEF,
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for n in (0, 1)
    ]
    first, second = map(finish, nodes)
    assert (first.code, second.code, second.out) == (0, 0, ""), first.err + second.err
    assert [case["status"] for case in first.cases.values()] == ["ok"] * 4 + ["unsupported"] * 2
    traffic = [
        (one["tables"], one["sent_bytes"], one["received_bytes"])
        for one in first.json["sharding"]["ranks"]
    ]
    assert traffic == [([0], 1280, 0), ([], 0, 1280)]


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("DiesOnRankOne", "rank 1: the worker crashed with SIGABRT"),
        ("HangsOnRankOne", "rank 1 hung"),
    ],
)
def test_a_lost_rank_is_named_and_ends_the_job(tmp_path, backend, reason):
    # A short timeout only where it is the subject: a slow machine cannot make a crash a hang.
    timeout = "--timeout=10" if "hung" in reason else "--timeout=200"
    result = dist(tmp_path, *SKEWED, f"--backend=faulty:{backend}", timeout)
    (case,) = json.loads((tmp_path / "r.json").read_text())["cases"]
    assert (result.code, result.json["complete"]) == (1, False), result.err
    assert case["reason"].startswith(reason)
    assert (case["status"], case["median_us"]) == ("failed", None)
    assert (tmp_path / "hung").exists() == (backend == "HangsOnRankOne")
    assert eventually(lambda: not marked(tmp_path), 10)


def test_memory_is_checked_for_each_rank(tmp_path):
    flags = ("--batch-sizes=1,1;1,1", "--plan=round-robin", "--rows=100000000000,5")
    assert dist(tmp_path, *flags, "--backend=torch").is_refusal("rank 0", "TB")


def test_the_rank_that_others_wait_for_is_blamed():
    waiting, own_error = (
        RankOutcome("raised", "Connection closed", 5),
        RankOutcome("raised", "bad kernel", 4),
    )
    assert blame([waiting, own_error], 9) == "rank 1: bad kernel"
    assert blame([waiting, RankOutcome("died", "crashed", 5)], 9) == "rank 1: crashed"
    assert blame(
        [
            RankOutcome("timed out", "", 7),
            RankOutcome("stopped", "", 5),
            RankOutcome("stopped", "", 7),
        ],
        9,
    ).startswith("rank 1 hung")


def test_plans_are_counted_without_launching(cli, tmp_path):
    def plan(name):
        return cli("params", *SKEWED, "--bag-size=1", "--plan", name, "--format=json")

    (tmp_path / "plan.toml").write_text("owners = [1, 1, 1, 0]")
    assert [plan(name).json["owners"] for name in ("round-robin", "balanced", "plan.toml")] == [
        [0, 1, 0, 1],
        [0, 1, 1, 0],
        [1, 1, 1, 0],
    ]
    heavy = plan("round-robin").json["ranks"][0]
    assert (
        heavy["lookups"],
        heavy["lookup_bytes"],
        heavy["sent_bytes"],
        heavy["received_bytes"],
    ) == (
        34,
        2720,
        544,
        64,
    )
    assert "counted, not timed" in cli("params", *SKEWED, "--plan=balanced").out
    for text, words in [
        ("[0]", "places 1 tables"),
        ("[0, 0, 0, 2]", "no rank 2"),
        ('{"0": 1}', "table 1: it has no rank"),
    ]:
        (tmp_path / "plan.json").write_text(text)
        assert plan("plan.json").is_refusal("plan.json", words)
    assert plan("balance").is_refusal("'balanced'")


def test_bad_usage(cli):
    assert cli("dist", "--nproc=2").is_refusal("4 ranks", "world size is 2")
    assert cli("dist").is_refusal("--nproc", "torchrun")
