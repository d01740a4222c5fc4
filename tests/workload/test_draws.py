import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from embbench.workload.batches import inputs_sha256
from embbench.workload.draws import Purpose, RowSampler, Skew, _alias_table, sizes, stream
from embbench.workload.inputs import timed_batches
from tests.support.helpers import load_workloads, tiny


def bits():
    return stream(0, Purpose.INDICES)


@pytest.mark.parametrize("shape", ["normal", "uniform", "lognormal"])
@pytest.mark.parametrize(
    ("mean", "std"), [(0.6, 0), (2.9, 0), (0.58, 1), (3, 6), (20, 5), (1000, 10)]
)
def test_sizes_keep_their_mean(shape, mean, std):
    drawn = sizes(bits(), 400_000, mean, std, shape)
    assert drawn.min() >= 0
    assert drawn.mean() == pytest.approx(mean, rel=0.015)
    if std and shape == "normal":
        assert drawn.std() == pytest.approx(std, rel=0.06)


@pytest.mark.parametrize(
    "skew",
    [
        Skew(3, 1.2),
        Skew(1000, 0),
        Skew(5000, 0.3),
        Skew(200_000, 1.0),
        Skew(200_000, 1.15),
        Skew(50_000, 3),
        Skew(20_000, 1.1, offset=0.2, heavy_hitters=(0.2, 0.1)),
    ],
)
def test_rows_fit_the_exact_law(skew):
    count, sampler = 2_000_000, RowSampler(skew, seed=1, table=0)
    tail = (np.arange(skew.rows - len(skew.heavy_hitters)) + skew.offset) ** -float(skew.exponent)
    expected = count * np.concatenate(
        [skew.heavy_hitters, tail / tail.sum() * (1 - sum(skew.heavy_hitters))]
    )
    by_rank = np.bincount(sampler.draw(bits(), count), minlength=skew.rows)[
        sampler.row_of_rank(np.arange(skew.rows))
    ]
    # Rare rows are pooled.
    _, bins = np.unique((np.cumsum(expected[::-1]) // 200)[::-1], return_inverse=True)
    assert stats.chisquare(np.bincount(bins, by_rank), np.bincount(bins, expected)).pvalue > 0.001


@given(st.integers(1, 2**40), st.floats(0, 1000))
def test_rows_stay_in_the_table(rows, exponent):
    drawn = RowSampler(Skew(rows, exponent), 0, 0).draw(bits(), 500)
    assert 0 <= drawn.min() <= drawn.max() < rows


@given(st.integers(1, 3000))
def test_scattering_is_a_permutation(rows):
    assert sorted(RowSampler(Skew(rows, 1), 0, 0).row_of_rank(np.arange(rows))) == list(range(rows))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12))
def test_the_alias_table_keeps_every_share(counts):
    shares, capacity = np.array(counts) * len(counts), sum(counts)
    thresholds, aliases = _alias_table(shares, capacity)
    assert 0 <= thresholds.min() <= thresholds.max() <= capacity
    assert (
        thresholds + np.bincount(aliases, capacity - thresholds, len(counts))
    ).tolist() == shares.tolist()


def test_redraw_changes_every_batch():
    matrices = [
        batch.matrix.tobytes()
        for batch in timed_batches(tiny(features=4, ranks=3, batch_std=30, redraw=True))
    ]
    assert len(set(matrices)) == 3


@pytest.mark.parametrize(
    ("name", "flags", "digest"),
    [
        ("small", {}, "7555cd954864c9f1"),
        ("criteo-kaggle", {}, "28dc3ecc9770309e"),
        ("mlperf-dlrm-v2", {"batches": 1}, "3ef4ebeadcab89be"),
    ],
)
def test_presets_never_change(name, flags, digest):
    (preset,) = load_workloads([name], flags)
    assert inputs_sha256(preset, timed_batches(preset)).startswith(digest)
