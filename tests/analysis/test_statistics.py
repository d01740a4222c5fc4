"""Error rates, by seeded simulation of a noisy machine."""

import numpy as np
import pytest
from scipy import stats

from embbench.analysis.compare.options import Tolerances
from embbench.analysis.estimates import Estimate, Run, judge, paired, unpaired
from tests.support.reports import case


def simulated_run(rng, slowdown, sensitivity, machine_sd):
    """Five processes on a machine whose speed moves within a run and between runs."""
    machine = rng.normal(0, machine_sd) + rng.normal(0, machine_sd, 5)
    times = np.log(slowdown) + sensitivity * machine + rng.normal(0, 0.02) + rng.normal(0, 0.05, 5)
    return Run(times, {"control": machine + rng.normal(0, 0.03, 5)})


@pytest.mark.parametrize(("sensitivity", "machine_sd"), [(1, 0), (0.7, 0.06), (1, 0.06), (2, 0.06)])
def test_stored_runs_rarely_alarm_and_mostly_catch(sensitivity, machine_sd):
    rng = np.random.default_rng(0)

    def share_slower(slowdown):
        runs = [
            [[simulated_run(rng, s, sensitivity, machine_sd)] for s in (1, slowdown)]
            for _ in range(400)
        ]
        return np.mean([judge(unpaired(*pair, 0.05 / 4), 0.05) == "slower" for pair in runs])

    assert share_slower(1) <= 0.02 / 4
    assert share_slower(1.5) >= 0.6  # of one case; a suite has several chances
    assert share_slower(3) == 1


def test_pairs_cover_the_truth_despite_outliers():
    rng = np.random.default_rng(0)

    def estimate(slowdown):
        machine = rng.lognormal(0, 0.3, (12, 9))
        bias = np.exp(
            rng.normal(0, 0.03, (12, 1))
            + rng.choice([0, 0.28, -0.28], (12, 1), p=[0.9, 0.05, 0.05])
        )
        sides = (
            machine * rng.lognormal(0, 0.02, (12, 9)) * factor for factor in (1, bias * slowdown)
        )
        return paired(*sides, 0.05)

    found = [estimate(1.1) for _ in range(500)]
    assert np.mean([one.low <= 1.1 <= one.high for one in found]) >= 0.93
    assert np.mean([judge(one, 0.05) == "slower" for one in found]) >= 0.85


def test_the_paired_interval_is_scipys_trimmed_one():
    logs = np.random.default_rng(1).normal(0.1, 0.05, 20)
    found = paired(np.ones((20, 1)), np.exp(logs)[:, None], 0.05)
    assert np.log(found.ratio) == pytest.approx(stats.trim_mean(logs, 0.2))
    assert np.log([found.low, found.high]) == pytest.approx(
        stats.mstats.trimmed_mean_ci(logs), rel=0.01
    )


def test_a_faster_machine_alone_makes_nothing_slower():
    base, head = (
        Run.of(case([100, 101, 99, 100, 100], probes_us={"p": [probe] * 5})) for probe in (100, 50)
    )
    assert judge(unpaired([base], [head], 0.05), 0.05) == "inconclusive"


def test_pooled_runs_that_disagree_widen_the_interval():
    steady, moved = (
        [Run.of(case([time, time * 1.001] * 3)) for time in times]
        for times in ([100, 100], [100, 130])
    )
    assert judge(unpaired(steady, moved, 0.05), 0.05) == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (1.06, 2, "slower"),
        (0.5, 0.94, "faster"),
        (0.5, 1.05, "unchanged"),
        (1.04, 1.06, "inconclusive"),
    ],
)
def test_verdicts_follow_the_interval(low, high, verdict):
    assert judge(Estimate(low, low, high), 0.05) == verdict


def test_tolerance_patterns():
    tolerances = Tolerances.parse(["10", "*/backward=20%", "w[dim=8]/*=0.5%"])
    assert [
        tolerances.of(name) for name in ("w/a/forward", "w/a/backward", "w[dim=8]/a/backward")
    ] == [0.1, 0.2, 0.005]


def test_processes_that_agree_do_not_hide_the_variance_between_runs():
    rng = np.random.default_rng(0)

    def run():
        return [Run.of(case(100 * np.exp(rng.normal(0, 0.04) + rng.normal(0, 0.01, 5))))]

    alarms = [judge(unpaired(run(), run(), 0.05 / 4), 0.05) == "slower" for _ in range(500)]
    assert np.mean(alarms) <= 0.02 / 4


def test_a_pooled_baseline_measures_that_variance():
    def runs(level, count):
        return [Run.of(case([level + number / 10] * 3)) for number in range(count)]

    assert judge(unpaired(runs(100, 1), runs(110, 1), 0.05), 0.05) == "inconclusive"
    assert judge(unpaired(runs(100, 6), runs(110, 1), 0.05), 0.05) == "slower"


def test_pairs_of_one_server_count_once():
    rng = np.random.default_rng(0)

    def covers():
        biased = np.exp(np.repeat(rng.normal(0, 0.05, 5), 4) + rng.normal(0, 0.005, 20))
        found = paired(np.ones((20, 1)), biased[:, None], 0.05, pairs_per_server=4)
        return found.low <= 1 <= found.high

    assert np.mean([covers() for _ in range(200)]) >= 0.92
