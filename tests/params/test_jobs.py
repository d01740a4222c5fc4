"""The params of a job with many steps, and the steps that a run takes from it."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import embbench
from embbench.analysis.job_findings import findings, notable_features
from embbench.commands.params import typical_step_notes
from embbench.params import stats
from embbench.params.reporter import clear_drifts, known_params, worst_step
from embbench.workload.steps import StepSizes, StepWork
from embbench.workload.summary import Drift
from tests.support.fake_client import serve_in_process
from tests.support.helpers import QUICK, load_workloads

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEY = "batch_size_per_feature_per_rank"
SIZES = np.array([[[40 + step % 3, 50], [10 + step, 12 + step]] for step in range(24)])
SIZES[17, 1, 1] = 333
RUN = (*QUICK, "--backend=torch", "--phase=forward", "--format=json")


@pytest.fixture(autouse=True)
def jobs(cli, monkeypatch):
    """The same sizes with ids, numbered 0, 10, 20 and so on, and without."""
    serve_in_process(monkeypatch)
    Path("job.json").write_text(json.dumps({"batch_sizes": SIZES.tolist(), "rows": 50}))
    trace = {}
    for step, matrix in enumerate(SIZES):
        bags = matrix.sum()
        batch = {"indices": np.arange(bags) % 50, "offsets": np.arange(bags + 1), KEY: matrix}
        trace |= {f"{10 * step}/{key}": array for key, array in batch.items()}
    np.savez("job.npz", **trace)


@pytest.mark.parametrize("cells_at_once", [5, 2**22])
@given(arrays(np.int64, array_shapes(min_dims=3, max_dims=3), elements=st.integers(1, 2**33)))
def test_statistics_are_numpys(monkeypatch, cells_at_once, sizes):
    monkeypatch.setattr(stats, "_CELLS_AT_ONCE", cells_at_once)
    result = embbench.batch_size_stats(sizes.tolist())
    groups = [sizes, *sizes.swapaxes(0, 1), *sizes.T]
    for found, cells in zip(
        [result.overall, *result.per_feature, *result.per_rank], groups, strict=True
    ):
        std = cells.std(ddof=1) if cells.size > 1 else 0
        wanted = [cells.mean(), std, cells.min(), cells.max(), *np.percentile(cells, (50, 95, 99))]
        figures = [found.mean, found.std, found.min, found.max, found.p50, found.p95, found.p99]
        assert figures == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("file", "stride"), [("job.json", 1), ("job.npz", 10)])
def test_params_describe_every_step(cli, file, stride):
    params = cli("params", file, "--format=json").json
    assert (params["steps"], params["typical_step"], params["worst_step"]) == (
        24,
        11 * stride,
        17 * stride,
    )
    assert [
        (drift["feature"], drift["before"], drift["after"]) for drift in params["drifting"]
    ] == [("f1", 11.5, 33.5)]
    assert (params[KEY], params["batch_size"]["total"]) == (SIZES[11].tolist(), SIZES[11].sum())
    assert params["batch_size"]["std"] == pytest.approx(SIZES.std(ddof=1))
    assert params["per_feature"][1]["drift"] == SIZES[-2:, 1].mean() / SIZES[:2, 1].mean()
    assert (params["worst"]["rank"], params["worst"]["feature"], params["busiest_rank"]) == (
        1,
        "f1",
        1,
    )


def test_work_is_lookups_where_they_are_known(cli):
    sizes = [[[100], [1]], [[10], [5]], [[50], [2]]]
    assert embbench.describe(batch_sizes=sizes).worst_step == 0
    assert embbench.describe(batch_sizes=sizes, bag_size=[1, 100]).worst_step == 1


def test_steady_noise_is_no_finding_and_500_features_fit_a_log():
    sizes = np.random.default_rng(0).poisson(5, (40, 500, 4))
    params = embbench.describe(batch_sizes=sizes, bag_size=1)
    assert (params.drifting, params.busiest_rank) == ([], None)
    lines = repr(params).splitlines()
    assert "No feature drifts in batch size by more than chance can explain in 40 steps." in lines
    assert len(lines) < 60 and max(map(len, lines)) <= 120


@pytest.mark.parametrize(("file", "stride"), [("job.json", 1), ("job.npz", 10)])
def test_a_long_job_is_timed_on_three_steps_and_its_report_repeats_them(cli, file, stride):
    report = cli("run", file, *RUN, "-o", "r.json").json
    (record,) = report["workloads"].values()
    assert record["spec"]["steps"] == [4 * stride, 11 * stride, 21 * stride]
    assert len(report["cases"][0]["samples_us"][0]) % 3 == 0
    assert record["params"]["batch_size"]["mean"] == SIZES[[4, 11, 21]].mean()
    assert f"--step worst picks step {17 * stride}" in record["notes"][-1]
    (again,) = cli("run", "r.json", *RUN).json["workloads"].values()
    assert (again["inputs_sha256"], again["params"]) == (record["inputs_sha256"], record["params"])


@pytest.mark.parametrize("file", ["job.json", "job.npz"])
@pytest.mark.parametrize(("step", "position"), [("worst", 17), ("typical", 11), ("0", 0)])
def test_one_step(cli, file, step, position):
    (record,) = cli("run", file, "--step", step, *RUN, "-o", "r.json").json["workloads"].values()
    assert (record["params"][KEY], record["params"]["steps"]) == (SIZES[position].tolist(), 1)
    (again,) = cli("run", "r.json", *RUN).json["workloads"].values()
    assert (again["inputs_sha256"], again["params"]) == (record["inputs_sha256"], record["params"])


def test_steps_elsewhere(cli):
    assert cli("params", "job.npz", "--step=17").is_refusal("no step 17", "0 to 230")
    assert cli("params", "small", "--step=3").is_refusal("one matrix")
    assert "job: step 17, 2 features" in cli("params", "job.json", "--step=worst").out
    assert cli("params", "job.json", "--step=last").is_refusal("typical, worst")
    assert cli("params", "job.json", "--batches=5", "--format=json").json["steps"] == 5
    worst = cli("params", "job.json", "--plan=round-robin", "--step=worst", "--format=json").json
    assert worst["ranks"][1]["lookups"] == 10 * SIZES[17, 1].sum()
    parts = cli("run", "job.json", "--plan=round-robin", *RUN).json["workloads"].values()
    assert [part["params"]["batch_size"]["max"] for part in parts] == [50, 33]
    drawn = ("--features=2", "--batch-size=9", "--batch-std=4", "--redraw", "--batches=5")
    whole = cli("params", *drawn, "--format=json").json
    one = cli("params", *drawn, "--step=worst", "--format=json").json
    assert one[KEY] == whole["worst"][KEY]


def test_every_format_has_the_same_figures(cli):
    result = embbench.describe("job.json")
    Path("p.csv").write_text(cli("params", "job.json", "--format=csv").out)
    for frame in (result.to_frame(), pandas.read_csv("p.csv")):
        assert list(frame.batch_size_p95) == pytest.approx(np.percentile(SIZES, 95, axis=(0, 2)))
        assert list(frame.worst_step) == [17, 17]
    assert list(result.to_frame("step").batch_size_max) == list(SIZES.max(axis=(1, 2)))
    assert list(result.to_frame("rank").busiest_in) == [0, 24]
    assert cli("params", "job.json", "--format=markdown").out.startswith("**Step 17 is the worst")
    page = cli("params", "job.json", "--format=html").out
    assert page.count("<svg") == 4 and "worst step, 17" in page


def test_two_periods(cli):
    names = {"feature_names": ["a", "b"], "rows": 50}
    embbench.describe(batch_sizes=SIZES, **names, output="last.json")
    this = embbench.describe(batch_sizes=SIZES * [[2], [1]], **names, output="this.json")
    assert cli("compare", "last.json", "last.json").code == 0
    result = cli("compare", "last.json", "this.json", "--format=json")
    changes = [(each["name"], each["ratio"], each["verdict"]) for each in result.json["features"]]
    assert (result.code, changes) == (1, [("a", 2, "grew"), ("b", 1, "unchanged")])
    assert cli("compare", "last.json", "this.json", "--tolerance=a=150").code == 0
    other = embbench.describe(batch_sizes=[[1], [2]], feature_names=["a", "c"])
    assert list(embbench.compare(this, other).to_frame().verdict) == ["shrank", "missing", "new"]
    assert cli("show", "this.json", "--format=json").json == json.loads(
        Path("this.json").read_text()
    )


def test_stored_params_give_the_step_that_is_asked_for(cli):
    embbench.describe("job.json", feature_names=["a", "b"], output="week.json")
    for given_as in (["week.json"], ["--batch-sizes=week.json"]):
        for step, position in (("worst", 17), ("typical", 11), (17, 17)):
            params = cli("params", *given_as, f"--step={step}", "--format=json").json
            assert (params[KEY], params["typical_step"]) == (SIZES[position].tolist(), position)
            assert [feature["name"] for feature in params["per_feature"]] == ["a", "b"]
    with pytest.raises(embbench.UserError, match="only two of the job's 24 steps"):
        embbench.describe("week.json")


def test_a_report_does_not_pass_off_a_timed_step_as_the_worst(cli):
    cli("run", "job.json", *RUN, "-o", "report.json")
    with pytest.raises(embbench.UserError, match="only the steps that were timed"):
        embbench.describe("report.json", step="worst")


@pytest.mark.parametrize("flags", [["--plan=balanced", "--format=json"], ["--format=fbgemm"]])
def test_what_is_made_from_one_step_names_it(cli, flags):
    assert "step 11, the typical one of the job's 24" in cli("params", "job.json", *flags).err
    assert not typical_step_notes(*load_workloads(["job.json"], {"step": "worst"}))


def test_a_feature_that_starts_empty_is_a_finding():
    sizes = np.full((30, 2, 2), 50)
    sizes[:10, 1] = 0
    assert embbench.describe(batch_sizes=sizes).drifting == [Drift("f1", "batch size", 0, 50)]


def test_a_comparison_says_that_the_ranks_changed():
    two, three = (embbench.describe(batch_sizes=[[8] * ranks]) for ranks in (2, 3))
    assert [note.kind for note in embbench.compare(two, three).caveats] == ["other-ranks"]


def test_reports_of_other_inputs_are_refused(cli):
    for name, sizes in (("base", "4,4;6,6"), ("head", "8,8;6,6")):
        cli("run", "--batch-sizes", sizes, "--rows=50", *RUN, "-o", f"{name}.json")
    result = cli("compare", "base.json", "head.json")
    assert result.code == 2 and "inputs" in result.err
    cli("params", "small", "-o", "p.json")
    assert cli("compare", "p.json", "head.json").is_refusal("params hold no times")


def test_params_do_not_replace_params_that_a_spec_reads(cli):
    cli("params", "small", "-o", "p.json")
    Path("spec.toml").write_text('batch_sizes = "p.json"')
    assert cli("params", "spec.toml", "-o", "p.json").is_refusal("input")


def described_log(name, sizes, lookups=None, **keywords):
    """Of arrays by step, feature and rank."""
    keys = [f"f{feature}" for feature in range(sizes.shape[1])]
    lines = [
        f"rank={rank} step={step} keys={keys} stride_per_key={sizes[step, :, rank].tolist()}"
        + ("" if lookups is None else f" length_per_key={lookups[step, :, rank].tolist()}")
        for step in range(len(sizes))
        for rank in range(sizes.shape[2])
    ]
    Path(name).write_text("\n".join(lines) + "\n")
    return embbench.describe(name, **keywords)


def test_a_history_that_grows_is_a_drift_at_one_batch_size():
    sizes = np.full((100, 2, 2), 8)
    lookups = 10 * sizes
    lookups[80:, 1] *= 10
    params = described_log("a.log", sizes, lookups)
    assert [(each.drift, each.lookups_drift) for each in params.per_feature] == [(1, 1), (1, 10)]
    assert params.drifting == [Drift("f1", "lookups", 80, 800)]
    assert (params.lookups.mean, params.per_feature[1].lookups.max) == (lookups.mean(), 800)
    assert repr(params).splitlines()[:3] == [
        "Step 80 is the worst of 100: rank 0's batch has 880 lookups, against at most 160 in "
        "step 0, the typical one.",
        "In rank 0's batch, feature f1 rose most, from its usual 80 lookups to 800.",
        "Over the job and in the mean rank's batch, f1 grows from 80.00 lookups to 800.0.",
    ]
    assert described_log("b.log", sizes).per_feature[1].lookups_drift is None


@pytest.mark.parametrize("steps", [5, 12, 40])
@pytest.mark.parametrize(
    ("draw", "arguments"),
    [("poisson", [0.3]), ("poisson", [20]), ("lognormal", [5, 0.7]), ("uniform", [0, 500])],
)
def test_steady_features_seldom_drift_however_many_there_are(steps, draw, arguments):
    (workload,) = load_workloads([], {"batch_sizes": [1] * 500})
    jobs = getattr(np.random.default_rng(0), draw)(*arguments, (100, steps, 500, 1)).astype(int)
    assert sum(any(clear_drifts(workload, job, "batch size")) for job in jobs) <= 5


@pytest.mark.parametrize("levels", [np.linspace(100, 1000, 12), [100] * 8 + [1000] * 4])
def test_one_feature_that_grows_tenfold_is_found_among_500_in_twelve_steps(levels):
    rng = np.random.default_rng(0)
    sizes = rng.poisson(100, (12, 500, 1))
    sizes[:, 7, 0] = rng.poisson(levels)
    assert [each.feature for each in embbench.describe(batch_sizes=sizes).drifting] == ["f7"]


def test_a_late_spike_is_no_drift_and_few_steps_cannot_tell():
    sizes = np.random.default_rng(0).poisson(100, (100, 2, 2))
    sizes[97, 0] = 5000
    assert embbench.describe(batch_sizes=sizes).drifting == []
    assert "that takes 10 steps, not 3" in repr(embbench.describe(batch_sizes=sizes[:3]))


@pytest.mark.parametrize(
    ("bags", "lookups", "verdict", "measure"),
    [
        (100, 10_000, "grew", "lookups"),
        (200, 1000, "grew", "batch size"),
        (110, 500, "shrank", "lookups"),
        (100, 0, "shrank", "lookups"),
        (102, 1020, "unchanged", None),
    ],
)
def test_two_periods_go_by_whichever_moved_more(bags, lookups, verdict, measure):
    ones = np.ones((3, 1, 2), dtype=int)
    base = described_log("base.log", 100 * ones, 1000 * ones)
    head = described_log("head.log", bags * ones, lookups * ones)
    (change,) = embbench.compare(base, head).features
    assert (change.ratio, change.lookups_ratio) == (bags / 100, lookups / 1000)
    assert (change.verdict, change.measure) == (verdict, measure)


def test_two_periods_compare_the_lookups_of_every_step_where_both_have_them():
    sizes = np.full((5, 1, 1), 10)
    base = described_log("base.log", sizes, 10 * sizes)
    head = described_log("head.log", sizes, sizes * np.array([10, 10, 10, 10, 60])[:, None, None])
    assert embbench.compare(base, head).features[0].lookups_ratio == 2
    without = embbench.compare(base, described_log("sizes.log", sizes))
    assert without.features[0].lookups_ratio is None and "not known on both" in repr(without)
    short, long = (embbench.describe(batch_sizes=[8], bag_size=n) for n in (2, 6))
    assert embbench.compare(short, long).features[0].lookups_ratio == 3


def test_what_varies_comes_first_on_the_page_too(cli):
    sizes = np.full((20, 60, 2), 256)
    sizes[:, 50:58] = np.random.default_rng(0).integers(28, 44, (20, 8, 2))
    lookups = sizes.copy()
    lookups[::2, 58] *= 3
    params = described_log("a.log", sizes, lookups)
    assert sorted(notable_features(params, 9)) == list(range(50, 59))
    page = cli("params", "a.log", "--format=html").out
    assert "feature f58, lookups" in page and page.count(": feature f5") == 6


def test_a_model_that_lacks_a_rank_has_no_worst_step(cli):
    shutil.copytree(FIXTURES / "capture-v2-two-ranks", "job", ignore=lambda *_: ["prod.rank1.npz"])
    described = embbench.describe("job", output="p.json")
    assert "missing-ranks" in [
        note["kind"] for note in cli("show", "p.json", "--format=json").json["caveats"]
    ]
    assert described.model is None
    for params in described.workloads.values():
        assert (params.worst_step, params.worst, params.busiest_rank) == (None, None, None)
    assert repr(described).startswith("Part of the model is missing, so it has no worst step")
    assert "<svg" in cli("params", "job", "--details", "--format=html").out


@pytest.mark.parametrize("selection", [{}, {"select_features": "history"}])
def test_a_model_and_its_calls_have_one_typical_step(selection):
    described = embbench.describe(FIXTURES / "capture-v2-row-wise", **selection)
    of_calls = {params.typical_step for params in described.workloads.values()}
    assert of_calls == {described.model.typical_step} == {0 if selection else 2}


def test_the_mean_rank_stands_in_where_the_ranks_cannot_be_told_apart():
    sizes = np.full((3, 2, 2), 8)
    sizes[1, 0, 0] = 64
    (workload,) = load_workloads([], {"batch_sizes": sizes.tolist()})
    worst = worst_step(workload, StepWork(workload.job), 0, tells_ranks=False)
    assert (worst.rank, worst.work, worst.typical_work) == (None, 44, 16)
    assert (worst.feature, worst.usual_feature_work, worst.feature_work) == ("f0", 8, 36)


def test_a_call_says_how_often_it_is_made():
    sizes = np.full((8, 2, 2), 8)
    sizes[2:, 1] = 0
    seldom = embbench.describe(batch_sizes=sizes, plan="round-robin", sweep="owner=0,1")
    assert [params.frequency for params in seldom.workloads.values()] == [1, 0.25]
    assert "25.0% of steps" in repr(seldom)


def test_a_feature_is_blamed_only_for_a_real_share_of_the_worst_step():
    sizes = np.full((5, 40, 2), 100)
    sizes[3, :, 0] += 1
    (sentence,) = findings(embbench.describe(batch_sizes=sizes))
    assert sentence.endswith("has 4,040 bags, against at most 4,000 in step 0, the typical one.")


def test_steps_that_are_all_alike_each_count():
    feature = embbench.describe(batch_sizes=[[[1, 1], [2, 3]]] * 30).per_feature[1]
    assert (round(feature.batch_size.std, 3), feature.batch_size.p95) == (0.504, 3)


@pytest.mark.parametrize(("step", "when"), [(None, "Over all 6 steps"), (3, "In step 3")])
def test_a_ranks_share_of_the_lookups_names_its_steps(step, when):
    model = embbench.describe(FIXTURES / "capture-v2-two-ranks", step=step).model
    assert list(findings(model))[-1].startswith(f"{when}, rank 1's tables serve the most")


def test_a_page_plots_only_the_whole_model_and_only_what_varies(cli):
    page = cli("params", FIXTURES / "capture-v2-two-ranks", "--format=html").out
    titles = re.findall("<figure>\n<h2>(.*)</h2>", page)
    assert titles and all("(whole model)" in title for title in titles)
    Path("even.json").write_text(json.dumps({"batch_sizes": [[[4, 4], [4, 4]]] * 5}))
    page = cli("params", "even.json", "--format=html").out
    assert page.count("<figure>") == page.count('href="#plots"') == 0


def test_bags_vary_as_much_in_the_steps_that_were_not_counted():
    lookups = np.random.default_rng(0).integers(100, 300, (1000, 1, 1))
    job = StepSizes(
        np.full_like(lookups, 10), np.arange(1000), lookups, kept=tuple(range(0, 1000, 10))
    )
    (workload,) = load_workloads([], {"batch_sizes": [10]})
    (feature,) = known_params(replace(workload, job=job)).per_feature
    assert feature.lookups.std == pytest.approx(lookups.std(), rel=0.1)
