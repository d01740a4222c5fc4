"""A model in a comparison and in a history: its slowest rank, and then its calls."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import embbench
from embbench.notes import InputNote
from embbench.report.records import Git
from embbench.version import METHOD
from tests.support.fake_client import scripted
from tests.support.helpers import git
from tests.support.reports import model_report, saved

TOTAL = "m.slowest-rank/torch/step"
MODEL = ("--batch-sizes=2,1;1,3;2,2", "--rows=50", "--backend=torch", "--phase=step")


def steady(time_us):
    return [time_us * factor for factor in (1, 1.001, 0.999, 1, 1)]


def model(b_us=400, **keywords):
    ranks = {0: {"a": steady(100), "b": steady(b_us)}, 1: {"a": steady(180)}}
    return model_report(ranks, {"b": 0.25}, peak_memory_bytes=35 * 10**6, **keywords)


def test_the_slowest_rank_leads_and_counts_a_call_as_often_as_it_is_made():
    total, *calls = (comparison := embbench.compare(model(), model(1200))).cases
    assert (total.id, total.verdict, total.calls) == (TOTAL, "slower", [call.id for call in calls])
    assert (total.base_us, total.head_us) == pytest.approx((200, 400))
    assert (total.base_table_bytes, total.head_table_bytes) == (6400, 6400)  # and not the peaks
    assert comparison.geometric_mean.cases == len(calls) == 3
    assert comparison.gate.reason.startswith(f"Fails: {TOTAL} is ")


def test_another_rank_takes_over_as_the_slowest():
    assert embbench.compare(model(), model(40)).cases[0].head_us == pytest.approx(180)


def test_an_incomplete_model_has_no_total(tmp_path):
    whole = model()
    lacks_a_rank = model(notes=[InputNote.MISSING_RANKS.note(count=1, world_size=3, ranks="2")])
    lacks_a_call = replace(whole, cases=whole.cases[1:])
    declines = model_report({0: {"a": steady(1), "b": []}, 1: {"a": steady(1)}})
    for number, report in enumerate([whole, lacks_a_rank, lacks_a_call, declines]):
        path = saved(tmp_path / str(number) / "r.json", replace(report, method=METHOD))
        for found in (embbench.compare(path, path).cases, embbench.history(path.parent).series):
            assert (TOTAL in [each.id for each in found]) == (report is whole)


@pytest.mark.parametrize(("pattern", "ids"), [("*slowest*", [TOTAL]), ("*rank1*", ["m.a.rank1"])])
def test_a_total_is_of_all_the_calls_whichever_cases_are_named(pattern, ids):
    (case,) = embbench.compare(model(), model(), case=pattern).cases
    assert case.id.startswith(ids[0]) and round(case.base_us) == (200 if case.calls else 180)


def test_a_slow_machine_is_not_blamed_on_the_model():
    def run(slow):
        ranks = {rank: {"a": steady(100 * slow)} for rank in range(2)}
        return model_report(ranks, probes_us={"control": [slow] * 5})

    total = embbench.compare(run(1.0), run(1.5)).cases[0]
    assert (total.verdict, total.corrected_ratio) == ("inconclusive", pytest.approx(1))


def test_a_renamed_model_keeps_its_total(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 100 + call.process)
    for name in ("old", "new"):
        cli("run", *MODEL, "--plan=round-robin", f"--name={name}", "-o", f"{name}.json")
    result = cli("compare", "old.json", "new.json", "--format=json")
    assert (result.code, result.json["cases"][0]["id"]) == (0, "new.slowest-rank/torch/step")


def test_confirm_measures_all_the_calls_of_a_doubtful_total(cli, monkeypatch):
    def time_us(call):
        slow_us = float(((call.interpreter.checkout or Path()) / "time_us").read_text())
        return (slow_us if call.workload.part.owner else 50) + call.process / 100

    scripted(monkeypatch, time_us)
    git("init", "-q")
    for name, time in (("base", "100"), ("head", "110")):
        Path("time_us").write_text(time)
        git("add", "time_us")
        git("commit", "-qm", name)
        cli("run", *MODEL, "--plan=round-robin", "-o", f"{name}.json")
    result = cli("compare", "base.json", "head.json", "--confirm", "--case=*slow*", "--format=json")
    (total,) = result.json["cases"]
    assert (result.code, total["confirmed"], round(total["ratio"], 2)) == (1, True, 1.1)


def test_two_plans_add_up_a_ranks_calls_and_say_nothing_of_idle_ones(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 100 + call.process / 100)
    Path("plan.json").write_text(json.dumps(["row-wise", 0, 1]))
    sides = ("ab", "set:plan=plan.json", "set:plan=round-robin", *MODEL, "--format=json")
    result = cli(*sides)
    (total,) = result.json["cases"]
    assert (total["verdict"], round(total["ratio"], 2)) == ("faster", 0.5)
    assert "idle-rank" not in [note["kind"] for note in result.json["caveats"]]
    assert cli(*sides, "--case=*rank0/*").is_refusal("every call")
    assert cli(*sides, f"--case={total['id']}").json["cases"] == [total]


def test_a_nightly_job_takes_one_screen(cli):
    rng, note = np.random.default_rng(0), InputNote.PLAN_SCALED.note()
    for night, level in enumerate([100, 100, 100, 300, 300, 300]):
        ranks = {
            rank: {module: list(level * rng.lognormal(0, 0.05, 5)) for module in "abc"}
            for rank in range(8)
        }
        phases = ("forward", "backward", "step")
        report = model_report(ranks, notes=[note], backends=("torch", "other"), phases=phases)
        environment = replace(report.environment, git=Git(f"{night}" * 40, False, depth=night))
        saved(Path(f"h/{night}.json"), replace(report, environment=environment, method=METHOD))
    for command in ("compare h/0.json h/5.json", "compare h/0.json h/1.json", "history h"):
        result = cli(*command.split())
        lines = result.out.splitlines()
        assert len(lines) <= 50 and lines[3].startswith("m.slowest-rank/torch/")
        assert result.said.count(note.text) == 1
    series = cli("history", "h", "--format=json").json["series"]
    assert [[step["point"] for step in one["steps"]] for one in series[:6]] == [[3]] * 6
    assert [one["is_total"] for one in series] == [True] * 6 + [False] * 144
