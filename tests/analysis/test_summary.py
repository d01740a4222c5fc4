import pytest
from scipy import stats

from embbench.analysis.medians import median_interval
from embbench.analysis.summary import summarise_case
from embbench.report.records import GpuActivity, Interval
from tests.support.reports import case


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
    assert interval.confidence >= 0.95 or interval.low_us == 0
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
