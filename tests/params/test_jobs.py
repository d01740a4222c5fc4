"""The params of a job with many steps, and the steps that a run takes from it."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import embbench
from embbench.params import stats
from tests.support.fake_client import serve_in_process
from tests.support.helpers import QUICK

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
    if (sizes == sizes[0]).all():
        sizes = sizes[:1]
    groups = [sizes, *sizes.swapaxes(0, 1), *sizes.T]
    for own, cells in zip(
        [result.overall, *result.per_feature, *result.per_rank], groups, strict=True
    ):
        std = cells.std(ddof=1) if cells.size > 1 else 0
        wanted = [cells.mean(), std, cells.min(), cells.max(), *np.percentile(cells, (50, 95, 99))]
        figures = [own.mean, own.std, own.min, own.max, own.p50, own.p95, own.p99]
        assert figures == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("file", "stride"), [("job.json", 1), ("job.npz", 10)])
def test_params_describe_every_step(cli, file, stride):
    params = cli("params", file, "--format=json").json
    assert (params["steps"], params["typical_step"], params["worst_step"]) == (
        24,
        11 * stride,
        17 * stride,
    )
    assert "f1 grows to 2.91x its size" in cli("params", file).out
    assert (params[KEY], params["batch_size"]["total"]) == (SIZES[11].tolist(), SIZES[11].sum())
    assert params["batch_size"]["std"] == pytest.approx(SIZES.std(ddof=1))
    assert params["per_feature"][1]["drift"] == SIZES[-2:, 1].mean() / SIZES[:2, 1].mean()
    assert (params["worst"]["rank"], params["worst"]["feature"], params["busiest_rank"]) == (
        1,
        "f1",
        1,
    )
    assert cli("params", file).out.startswith(
        f"Step {17 * stride} is the worst of 24: rank 1's batch has 383"
    )


def test_work_is_lookups_where_they_are_known(cli):
    sizes = [[[100], [1]], [[10], [5]], [[50], [2]]]
    assert embbench.describe(batch_sizes=sizes).worst_step == 0
    assert embbench.describe(batch_sizes=sizes, bag_size=[1, 100]).worst_step == 1


def test_steady_noise_is_no_finding_and_500_features_fit_a_log():
    sizes = np.random.default_rng(0).poisson(5, (40, 500, 4))
    lines = repr(embbench.describe(batch_sizes=sizes, bag_size=1)).splitlines()
    assert "No feature clearly grows or shrinks over the job. No rank's own batch is" in lines[2]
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
    assert "typical one" not in cli("params", "job.json", *flags, "--step=worst").err


def test_a_feature_that_starts_empty_is_a_finding():
    sizes = np.full((30, 2, 2), 50)
    sizes[:10, 1] = 0
    assert "f1 grows from no samples" in repr(embbench.describe(batch_sizes=sizes))


def test_a_comparison_says_that_the_ranks_changed():
    two, three = (embbench.describe(batch_sizes=[[8] * ranks]) for ranks in (2, 3))
    assert "ranks went from 2 to 3" in repr(embbench.compare(two, three))


def test_reports_of_other_inputs_are_refused_with_their_sizes(cli):
    for name, sizes in (("base", "4,4;6,6"), ("head", "8,8;6,6")):
        cli("run", "--batch-sizes", sizes, "--rows=50", *RUN, "-o", f"{name}.json")
    result = cli("compare", "base.json", "head.json")
    assert result.code == 2 and "1 grew, 1 unchanged" in result.out and "inputs" in result.err
    cli("params", "small", "-o", "p.json")
    assert cli("compare", "p.json", "head.json").is_refusal("params hold no times")


def test_params_do_not_replace_params_that_a_spec_reads(cli):
    cli("params", "small", "-o", "p.json")
    Path("spec.toml").write_text('batch_sizes = "p.json"')
    assert cli("params", "spec.toml", "-o", "p.json").is_refusal("input")
