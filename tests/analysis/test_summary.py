import pytest
from scipy import stats

from embbench.analysis.summary import fastest_backends
from embbench.analysis.times import median_interval
from embbench.report.records import GpuActivity, Interval
from tests.support.reports import case, report, summarise_case


def test_each_process_counts_once():
    summary = summarise_case(case([1], samples_us=[[10.0] * 99, [11.0], [12.0]]))
    assert (summary.median_us, summary.interval, summary.warnings) == (
        11,
        Interval(10, 12, 0.75),
        [],
    )


@pytest.mark.parametrize("count", [2, 5, 6, 9, 20, 2000])
def test_the_interval_has_the_confidence_it_claims(count):
    interval = median_interval(range(count))
    assert interval.confidence == pytest.approx(
        1 - 2 * stats.binom.cdf(interval.low_us, count, 0.5)
    )
    assert (interval.confidence >= 0.95) == (count >= 6)  # fewer values cannot reach 95%
    assert 1 - 2 * stats.binom.cdf(interval.low_us + 1, count, 0.5) < 0.95


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"samples_us": [[5.0]]}, "one process"),
        ({"samples_us": [[5.0], [9.0]]}, "noisy"),
        ({"samples_us": [[20.0] * 6 + [10.0] * 6] * 2}, "drifted by -50%"),
        ({"gpu_activity": [GpuActivity([9.0], [1400], [], [])]}, "launch-bound"),
        (
            {"gpu_activity": [GpuActivity([1.0, 1.0], [900], [1], ["power cap"])]},
            "(power cap) in 1 of 2",
        ),
        ({"gpu_activity": [GpuActivity([1.0], [], [], [])]}, "NVML"),
    ],
)
def test_warnings(fields, word):
    (warning,) = summarise_case(case([10, 10], device_samples_us=[[1.0]], **fields)).warnings
    assert word in warning


def test_the_rates_of_a_phase_are_over_one_clock():
    fast = case([10, 10], "a", device_samples_us=[[2.0], [2.0]])
    waits = case([20, 20], "b")
    step = case([10, 10], "a", "step", device_samples_us=[[2.0], [2.0]])
    cases = report(fast, waits, step).cases
    assert [each.rate_clock for each in cases] == ["call", "call", "device"]
    assert [each.lookups_per_s for each in cases] == pytest.approx([2.1e6, 1.05e6, 10.5e6])


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ([100, 101, 102, 103, 104], [120, 121, 122, 123, 124], "a"),
        ([100, 101, 102, 103, 104], [105, 106, 107, 108, 109], None),
        ([100, 101], [120, 121], None),
        ([100, 101], [220, 221], "a"),
        ([100], [900], None),
    ],
)
def test_no_winner_is_named_within_the_noise(first, second, winner):
    (fastest,) = fastest_backends(report(case(first, "a"), case(second, "b")).cases).values()
    assert (fastest and fastest.backend) == winner
