import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import embbench
from embbench.notes import Note
from embbench.report.records import Git, Gpu, Hardware, Pairing
from tests.support.reports import case, report, saved

STEADY = np.array([100, 101, 99, 100, 100.5])


@pytest.fixture
def compare(cli, tmp_path):
    def run(head, *flags, base=None):
        paths = (
            saved(tmp_path / "base.json", base or report(case(STEADY))),
            saved(tmp_path / "head.json", head),
        )
        return cli("compare", *paths, *flags)

    return run


@pytest.mark.parametrize(
    ("head", "flags", "verdicts", "code"),
    [
        ([case(STEADY)], ["--strict"], ["inconclusive"], 3),
        ([case(STEADY)], ["--strict", "--tolerance=25"], ["unchanged"], 0),
        ([case(STEADY * 1.5)], [], ["slower"], 1),
        ([case(STEADY * 1.5)], ["--tolerance", "*/torch/*=90"], ["unchanged"], 0),
        ([case(STEADY / 2)], ["--strict"], ["faster"], 0),
        ([case(STEADY * 1.05)], [], ["inconclusive"], 0),
        ([case([500])], [], ["inconclusive"], 3),
        ([case([], status="failed", reason="crash")], [], ["failed"], 1),
        ([case([], status="unsupported", reason="no")], [], ["missing"], 1),
        ([case(STEADY), case(STEADY, "other")], ["--tolerance=25"], ["unchanged", "new"], 0),
    ],
)
def test_verdicts_and_exit_codes(compare, head, flags, verdicts, code):
    result = compare(report(*head), *flags, "--format", "json")
    assert ([one["verdict"] for one in result.json["cases"]], result.code) == (verdicts, code)
    assert all(
        one["note"]
        for one in result.json["cases"]
        if one["verdict"] in ("inconclusive", "failed", "missing")
    )


def test_too_few_processes_are_named_as_the_cause(compare):
    (one,) = compare(report(case([100, 130])), "--format=json").json["cases"]
    assert one["verdict"] == "inconclusive" and "--processes 5" in one["note"]


def test_a_case_that_went_missing_fails(compare):
    base = report(case(STEADY), case(STEADY, "other"))
    result = compare(report(case(STEADY), complete=False), "--format=json", base=base)
    verdicts = [one["verdict"] for one in result.json["cases"]]
    assert (result.code, verdicts) == (1, ["inconclusive", "missing"])
    assert [note["kind"] for note in result.json["caveats"]] == ["incomplete"]


def test_what_neither_side_could_run_is_counted_and_named(compare):
    declined = [case([], name, status="unsupported", reason="no VBE") for name in ("a", "b")]
    both = report(case(STEADY), *declined)
    shown = compare(both, base=both).out
    assert (
        "w/a/forward and w/b/forward: not judged, since neither side could run it: no VBE" in shown
    )
    assert "3 cases: 1 inconclusive, 2 not judged." in shown


def test_what_may_be_faster_is_not_said_to_be_unchanged(compare):
    head = report(case(STEADY * 0.85))
    assert compare(head, "--format=json").json["cases"][0]["verdict"] == "unchanged"
    assert "| not slower |" in compare(head, "--format=markdown").out


def test_a_paired_ratio_that_is_not_the_quotient_says_why(compare):
    def side(name, times):
        return replace(report(case(times)), pairing=Pairing("one", name, name, 1))

    base, outlier = side("base", [100] * 10), side("head", [100] * 9 + [900])
    assert "quotient" in compare(outlier, base=base).out


def test_a_note_that_each_side_has_on_another_case_is_said_once():
    def side(*noted):
        cases = [
            replace(case(STEADY, name), caveats=[Note("odd", "odd")] * (name in noted))
            for name in "ab"
        ]
        return replace(report(*cases), cases=cases)

    assert embbench.compare(side("a"), side()).warnings == ["w/a/forward, in base only: odd"]
    assert embbench.compare(side("a"), side("b")).warnings == ["w/a/forward and w/b/forward: odd"]


def test_a_renamed_workload_is_matched_by_its_inputs(compare):
    result = compare(report(case(STEADY * 2, workload="w2")), "--format=json")
    assert result.code == 1 and [note["kind"] for note in result.json["caveats"]] == ["renamed"]


def test_a_slow_machine_is_not_blamed_on_the_commit(compare):
    base, head = (
        report(case(STEADY * slow, probes_us={"python": [slow] * 5})) for slow in (1.0, 1.4)
    )
    result = compare(head, base=base)
    assert result.code == 0
    assert "the machine's speed or load differed" in result.said


def test_caches_that_cooled_on_a_crowded_machine_are_not_blamed_on_the_commit(compare):
    def run(slowdown, share):
        return report(case(STEADY * slowdown, core_wait_share=[share] * 5))

    result = compare(run(1.35, 0.6), base=run(1, 0))
    assert result.code == 0 and "the machine's speed or load differed" in result.said
    assert compare(run(1.35, 0), base=run(1, 0)).code == 1
    assert compare(run(1.35, 0.6), base=run(1, 0.6)).code == 1
    assert compare(run(1.7, 0.6), base=run(1, 0)).code == 1
    hidden = compare(run(1, 0), "--format=json", base=run(1.25, 0.6)).json["cases"][0]
    assert hidden["verdict"] == "inconclusive"


def test_more_cases_widen_every_interval(compare):
    many = report(*(case(STEADY, f"b{number}") for number in range(20)), case(STEADY))
    alone = compare(report(case(STEADY)), "--format=json").json["cases"][0]
    assert (
        compare(many, "--format=json", base=many).json["cases"][0]["high"] > alone["high"] + 0.005
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"threads": 2}, "threads: 1 -> 2"),
        ({"cache": "cold"}, "cache mode: warm -> cold"),
        ({"hardware": Hardware("Other CPU", "x86_64", 2, 1)}, "Other CPU"),
    ],
)
def test_other_conditions_are_refused_unless_allowed(compare, change, words):
    assert compare(report(case(STEADY), **change)).is_refusal(words, "--allow-different")
    allowed = compare(report(case(STEADY), **change), "--allow-different")
    assert allowed.code == 0 and words in allowed.out


@pytest.mark.parametrize(
    ("old", "new"), [('"inputs_sha256": "', '"inputs_sha256": "0'), ('"sum"', '"mean"')]
)
def test_other_work_is_refused(compare, cli, tmp_path, old, new):
    compare(report(case(STEADY)))
    (tmp_path / "head.json").write_text((tmp_path / "head.json").read_text().replace(old, new))
    result = cli("compare", "base.json", "head.json")
    assert result.code == 2 and "not comparable" in result.err
    assert ("w pooling" if "sum" in old else "inputs") in result.err


def test_what_differed_is_shown(compare):
    head = report(
        case(STEADY),
        git=Git("b" * 40, True),
        versions={"torch": "2.14.0"},
        switches={"FBGEMM_X": "1"},
    )
    shown = compare(head, "--format", "markdown").out
    assert all(
        words in shown
        for words in ("bbbbbbbb+dirty", "2.13.0 -&gt; 2.14.0", "FBGEMM_X: none", "| inconclusive |")
    )


def test_bad_usage(compare, cli):
    assert compare(report(case(STEADY, "other"))).is_refusal("no case in common")
    assert compare(report(case(STEADY)), "--tolerance", "0.05").is_refusal("5% or 0.05%")
    assert compare(report(case(STEADY)), "--tolerance", "typo=9").is_refusal("matches no case")
    assert cli("compare", "base.json", "absent.json").is_refusal("absent.json")


def test_folders_are_pooled_and_copies_count_once(cli, tmp_path):
    for number, time in enumerate(STEADY):
        saved(tmp_path / "base" / f"{number}.json", report(case([time])))
        saved(tmp_path / "head" / f"{number}.json", report(case([time * 2])))
        saved(tmp_path / "copies" / f"{number}.json", report(case([200])))
    assert [cli("compare", "base", head, "--strict").code for head in ("head", "copies")] == [1, 3]


def test_exports(cli, tmp_path):
    path = saved(tmp_path / "r.json", report(case([9, 10, 12]), case([], "x", status="failed")))
    assert cli("show", path, "--format", "github-benchmark").json == [
        {"name": "w/torch/forward", "unit": "us", "value": 10, "range": "± 2.000"}
    ]
    latency = {"value": 10_000, "lower_value": 9_000, "upper_value": 12_000}
    version_1 = {"w/torch/forward": [{"measures": {"latency": latency}}]}
    assert cli("show", path, "--format", "bencher-v1").json == version_1
    assert cli("show", path, "--format", "bencher").json == {
        "w/torch/forward": {"latency": latency}
    }


def test_reading_commands_never_import_torch(tmp_path):
    path = str(saved(tmp_path / "r.json", report(case(STEADY))))
    commands = [
        ["--help"],
        ["run", "--help"],
        ["show", path],
        ["compare", path, path],
        ["history", str(tmp_path)],
    ]
    script = (
        f"from embbench.cli.main import *; print([invoke(c) for c in {commands}], 'torch' in "
        "sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 0, 0, 0] False"


def history_of(cli, folder, levels, *flags):
    rng = np.random.default_rng(0)
    for depth, level in enumerate(levels):
        commit = Git(f"{depth:08d}", False, committed_at=1000 - depth, depth=depth)  # dates mislead
        one = report(case(level * rng.lognormal(0, 0.04, 5)), git=commit)
        saved(folder / f"{rng.integers(10**9)}.json", one)
    return cli("history", folder, *flags)


@pytest.mark.parametrize(
    ("levels", "steps"),
    [
        ([100] * 60, []),
        ([100] * 20 + [120] * 20 + [80] * 5, [(20, "slower"), (40, "faster")]),
        ([100] * 20 + [300] + [100] * 20, [(20, "slower"), (21, "faster")]),
        ([100], []),
    ],
)
def test_history_marks_the_commits_that_stepped(cli, tmp_path, levels, steps):
    (series,) = history_of(cli, tmp_path / "h", levels, "--format=json").json["series"]
    assert [(int(step["commit"]), step["verdict"]) for step in series["steps"]] == steps


def test_a_step_names_what_else_changed_there(cli, tmp_path):
    for depth, switches in enumerate([{}] * 3 + [{"FBGEMM_NEW": "1"}] * 3):
        commit = Git(f"{depth:08d}", False, depth=depth)
        one = report(case(STEADY * (3 if switches else 1)), git=commit, switches=switches)
        saved(tmp_path / "h" / f"{depth}.json", one)
    (series,) = cli("history", "h", "--format=json").json["series"]
    assert [step["also_changed"] for step in series["steps"]] == [["FBGEMM_NEW: none -> 1"]]
    assert "when this changed: FBGEMM_NEW" in cli("history", "h").said


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("what", ["switches", "versions"])
def test_a_change_of_software_at_one_commit_is_a_point(cli, tmp_path, what, factor):
    for night in range(6):
        software = {what: {"FBGEMM_NEW": "2" if night > 2 else "1"}}
        times = STEADY * (factor if night > 2 else 1)
        one = report(case(times), created=f"2026-01-0{night + 1}", **software)
        saved(tmp_path / "h" / f"{night}.json", one)
    (series,) = cli("history", "h", "--format=json").json["series"]
    points = [(point["median_us"], point["changed"]) for point in series["points"]]
    assert points == [(100, []), (100 * factor, ["FBGEMM_NEW: 1 -> 2"])]
    assert len(series["steps"]) == (factor > 1)
    assert "FBGEMM_NEW: 1 -> 2" in cli("history", "h").said


def test_a_failed_commit_stays_in_the_history_of_device_times(cli, tmp_path):
    hardware = Hardware("CPU", "x86_64", 2, 1, Gpu("GPU", 1, 1, 1, "9.0"))
    timed = case(STEADY, device_samples_us=[[50.0]] * 5)
    for depth, one in enumerate([timed, case([], status="failed", reason="crash"), timed]):
        commit = Git(f"{depth:08d}", False, depth=depth)
        saved(tmp_path / "h" / f"{depth}.json", report(one, git=commit, hardware=hardware))
    (series,) = cli("history", "h", "--metric=device", "--format=json").json["series"]
    assert [point["median_us"] for point in series["points"]] == [50, None, 50]


def test_a_failure_on_a_gpu_starts_no_series_of_device_times(cli, tmp_path):
    hardware = Hardware("CPU", "x86_64", 2, 1, Gpu("GPU", 1, 1, 1, "9.0"))
    waits = case(STEADY)  # for the GPU, and so has no device time
    for depth, one in enumerate([waits, case([], status="failed", reason="crash"), waits]):
        commit = Git(f"{depth:08d}", False, depth=depth)
        saved(tmp_path / "h" / f"{depth}.json", report(one, git=commit, hardware=hardware))
    found = cli("history", "h", "--format=json").json
    assert [series["metric"] for series in found["series"]] == ["call"]
    assert found["conclusion"].startswith("No case was shown to get slower or faster.")


@pytest.mark.parametrize("failed_night", [1, 2])
def test_only_a_cases_newest_inputs_say_whether_it_still_fails(cli, tmp_path, failed_night):
    for night in (1, 2):
        one = case([], status="failed", reason="crash") if night == failed_night else case(STEADY)
        stored = report(one, created=f"2026-01-0{night}")
        workloads = {"w": replace(stored.workloads["w"], inputs_sha256=str(night))}
        saved(tmp_path / "h" / f"{night}.json", replace(stored, workloads=workloads))
    conclusion = cli("history", "h", "--format=json").json["conclusion"]
    assert conclusion.startswith("w/torch/forward failed at the last point.") == (failed_night == 2)


def test_history_keeps_machines_apart(cli, tmp_path):
    saved(
        tmp_path / "h" / "other.json",
        report(case(STEADY * 9), hardware=Hardware("Other CPU", "x86_64", 2, 1)),
    )
    shown = history_of(cli, tmp_path / "h", [100] * 3 + [200] * 3).out
    assert "Other CPU" in shown and "Some CPU" in shown
    assert "▁▁▁███" in shown.replace("▂", "▁").replace("▇", "█")
    assert shown.count("er at ") == 1 and "slower at 00000003" in shown


@pytest.mark.parametrize("commits", [30, 100])
def test_history_reports_creep_as_drift_and_blames_no_commit(cli, tmp_path, commits):
    found = history_of(cli, tmp_path / "h", np.geomspace(100, 200, commits), "--format=json").json
    (series,) = found["series"]
    assert (series["steps"], [drift["verdict"] for drift in series["drift"]]) == ([], ["slower"])
    assert "drifted slower from 00000000" in cli("history", "h").out


def test_history_ends_with_what_could_have_gone_unseen(cli, tmp_path):
    (series,) = history_of(cli, tmp_path / "h", [100] * 30, "--format=json").json["series"]
    assert 1.05 < series["visible_ratio"] < series["visible_ratio_at_end"] < 1.3
    conclusion = cli("history", "h").out.splitlines()[-1]
    assert f"could hide a slowdown of up to {series['visible_ratio'] - 1:.1%}" in conclusion


def test_history_of_one_commit_cannot_tell(cli, tmp_path):
    found = history_of(cli, tmp_path / "h", [100], "--format=json").json
    assert found["series"][0]["visible_ratio"] is None
    assert found["conclusion"].startswith("Cannot tell whether w/torch/forward changed")


def test_a_step_that_was_found_is_not_counted_as_noise(cli, tmp_path):
    (series,) = history_of(cli, tmp_path / "h", [100] * 18 + [200] * 12, "--format=json").json[
        "series"
    ]
    assert len(series["steps"]) == 1 and series["visible_ratio"] < 1.2


def test_one_shallow_report_reorders_no_other(cli, tmp_path):
    saved(tmp_path / "h" / "shallow.json", report(case(STEADY), git=Git("shallow", False, 2000)))
    (series,) = history_of(cli, tmp_path / "h", [100] * 3, "--format=json").json["series"]
    commits = [point["commit"] for point in series["points"]]
    assert commits == ["00000000", "00000001", "00000002", "shallow"]
