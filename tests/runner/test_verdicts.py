"""Drives run, ab and dist to every verdict through a fake worker client."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.distributed import HashStore

from embbench.commands.answers import Front
from embbench.commands.dist import dist
from embbench.commands.options import DistOptions
from embbench.launch import ranks
from embbench.launch.ranks import Peers
from embbench.launch.workers import WorkerDiedError, WorkerError
from embbench.sources.options import WorkloadOptions
from tests.support.fake_client import scripted
from tests.support.helpers import TINY

AB = ("ab", "backend:k:Old", "backend:k:New", *TINY, "--format=json")


def noisy(slowdown, sd):
    rng = np.random.default_rng(1)
    return lambda call: 100 * rng.lognormal(0, sd) * (slowdown if call.backend == "k:New" else 1)


def failing(is_bad, error):
    def time_us(call):
        if is_bad(call):
            raise error
        return 100 + call.process / 100

    return time_us


@pytest.mark.parametrize(
    ("slowdown", "sd", "verdict", "code", "stops_early"),
    [
        (1.3, 0.01, "slower", 1, True),
        (0.7, 0.01, "faster", 0, True),
        (1.0, 0.01, "unchanged", 0, True),
        (1.05, 0.1, "inconclusive", 3, False),
    ],
)
def test_ab_verdicts(cli, monkeypatch, slowdown, sd, verdict, code, stops_early):
    script = scripted(monkeypatch, noisy(slowdown, sd))
    result = cli(*AB, "--strict")
    assert result.code == code
    assert [case["verdict"] for case in result.json["cases"]] == [verdict] * 3
    (pairs,) = set(script.measured.values())
    assert pairs <= 12 if stops_early else pairs == 40


def test_a_decided_case_stops_while_another_goes_on(cli, monkeypatch):
    clear, unclear = noisy(1, 0.01), noisy(1.05, 0.1)
    script = scripted(monkeypatch, lambda call: (unclear if call.phase == "step" else clear)(call))
    cli(*AB)
    assert script.measured["custom/k:New/backward"] <= 12
    assert script.measured["custom/k:New/step"] == 40


def test_one_slower_case_cuts_the_close_ones_short(cli, monkeypatch):
    clear, unclear = noisy(2, 0.01), noisy(1.05, 0.1)
    script = scripted(monkeypatch, lambda call: (unclear if call.phase == "step" else clear)(call))
    result = cli(*AB)
    assert (result.code, script.measured["custom/k:New/step"]) == (1, 10)
    assert "--case" in result.json["cases"][2]["note"]


def suite_of(cases):
    return (*AB, "--phase=forward", f"--sweep=seed={','.join(map(str, range(cases)))}")


@pytest.mark.parametrize(("count", "pairs"), [(20, 5), (6, 10)])
def test_beside_a_slower_case_a_large_suite_follows_only_suspects(cli, monkeypatch, count, pairs):
    def time_us(call):
        if call.backend == "k:Old":
            return 100
        swing = [0, -8, 8, -4, 4][call.process % 5]
        return {0: 200, 1: 104 + swing}.get(call.workload.seed, 100 + swing)

    script = scripted(monkeypatch, time_us)
    cases = cli(*suite_of(count)).json["cases"]
    assert [script.measured[case["id"]] for case in cases] == [5, 10] + [pairs] * (count - 2)
    assert all("--case" in case["note"] for case in cases[1:])


@pytest.mark.parametrize("is_noise_shared", [False, True])
def test_the_suites_mean_allows_for_cases_that_swing_together(cli, monkeypatch, is_noise_shared):
    def time_us(call):
        turn = call.process + (0 if is_noise_shared else call.workload.seed)
        return 100 if call.backend == "k:Old" else 103 + [0, -6, 6, -3, 3][turn % 5]

    scripted(monkeypatch, time_us)
    found = cli(*suite_of(6), "--processes=5").json
    mean = found["geometric_mean"]
    assert all(case["low"] < 1 for case in found["cases"])
    assert mean["low"] < mean["ratio"] == pytest.approx(1.029, abs=0.001)
    assert mean["low"] < 1


def test_more_cases_widen_only_the_end_that_raises_alarms(cli, monkeypatch):
    def time_us(call):
        return 100 + (call.process % 3 if call.backend == "k:New" else 1)

    scripted(monkeypatch, time_us)
    alone, among = (cli(*AB, *flags).json["cases"][0] for flags in (["--phase=forward"], []))
    assert among["low"] < alone["low"] < 1 < alone["high"] == among["high"]


def test_ab_failed_missing_and_new(cli, monkeypatch):
    def is_bad(call):
        return (call.backend, call.phase, call.process) == ("k:New", "forward", 3)

    declined = {("k:New", "backward"), ("k:Old", "step")}
    scripted(monkeypatch, failing(is_bad, WorkerError("wrong result")), declined)
    result = cli(*AB)
    verdicts = {case["id"].split("/")[-1]: case["verdict"] for case in result.json["cases"]}
    assert verdicts == {"forward": "failed", "backward": "missing", "step": "new"}
    assert result.code == 1


def test_a_late_failure_takes_the_time_of_its_own_case_only(cli, monkeypatch):
    def is_bad(call):
        return (call.phase, call.process) == ("forward", 4)

    script = scripted(monkeypatch, failing(is_bad, WorkerDiedError("crashed")))
    result = cli("run", *TINY, "--backend=torch", "--format=json")
    assert result.code == 1
    assert [case["median_us"] for case in result.json["cases"]] == [None, 100.02, 100.02]
    assert script.measured["custom/torch/step"] == 5


def test_an_interrupted_ab_gives_no_verdict(cli, monkeypatch, tmp_path):
    scripted(monkeypatch, failing(lambda call: call.process == 3, KeyboardInterrupt()))
    result = cli(*AB, "-o", "out")
    assert (result.code, result.out) == (130, "")
    assert cli("show", "out/head.json", "--format=json").json["complete"] is False


@pytest.fixture
def two_ranks(monkeypatch):
    """Each rank's runner in a thread. Gives their exit codes and rank 0's report."""
    store, thread, reports = HashStore(), threading.local(), []
    monkeypatch.setattr(ranks, "peers_under_torchrun", lambda: Peers(thread.rank, 2, range(2)))
    monkeypatch.setattr(ranks, "torchruns_store", lambda: store)

    def rank(number):
        thread.rank = number
        sources = WorkloadOptions(
            overrides={"batch_sizes": "2,1;1,3", "rows": 50}, plan="round-robin"
        )
        code = dist(front := Front(), sources, DistOptions(backends=("torch",)))
        reports.extend(filter(None, [front.result]))
        return code

    def run(time_us):
        scripted(monkeypatch, time_us)
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(rank, (0, 1))), reports[0]

    return run


def test_dist_names_the_rank_that_is_slow(two_ranks):
    codes, report = two_ranks(lambda call: (300 if call.rank == 1 else 100) + call.process)
    assert codes == [0, 0]
    assert [(case.median_us, case.straggler.rank) for case in report.cases] == [(302, 1)] * 3


def test_dist_names_nobody_where_ranks_take_turns_to_be_slow(two_ranks):
    _, report = two_ranks(lambda call: 120 if call.rank == call.process % 2 else 100)
    assert [case.straggler for case in report.cases] == [None] * 3


@pytest.mark.parametrize(
    ("error", "statuses"),
    [(WorkerError("wrong"), ["failed", "ok", "ok"]), (WorkerDiedError("crashed"), ["failed"])],
)
def test_dist_goes_on_after_a_wrong_result_but_not_after_a_death(two_ranks, error, statuses):
    codes, report = two_ranks(
        failing(lambda call: (call.rank, call.phase) == (1, "forward"), error)
    )
    assert (codes, [case.status for case in report.cases]) == ([1, 1], statuses)
    assert report.cases[0].reason == f"rank 1: {error}"
    assert report.complete == (len(statuses) == 3)


def test_every_rank_of_a_plan_is_measured_until_the_slowest_is_decided(cli, monkeypatch):
    clear, unclear = noisy(1, 0.01), noisy(1, 0.2)

    def time_us(call):
        return clear(call) if call.workload.part.owner else 10 * unclear(call)

    script = scripted(monkeypatch, time_us)
    sides = ("set:plan=round-robin", "set:plan=balanced")
    result = cli("ab", *sides, *TINY, "--backend=torch", "--phase=forward", "--strict")
    assert (result.code, list(script.measured.values())) == (3, [2 * 40] * 2)
