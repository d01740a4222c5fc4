"""The `torch` backward's path for GPUs, forced on the CPU."""

import pytest
import torch

from embbench.backends.torch import row_sums
from tests.support.helpers import EDGE_SHAPES, tiny, verified

SHAPES = EDGE_SHAPES | {
    "weighted mean": {"rows": 3, "bag_size": 20, "weighted": True, "pooling": "mean"},
    "unpooled": {"rows": 3, "pooling": "none"},
    "int32 indices": {"rows": 3, "bag_size": 20, "index_dtype": "int32"},
}


@pytest.fixture
def two_levels(monkeypatch):
    monkeypatch.setattr(row_sums, "_sums_in_two_levels", lambda device: True)


@pytest.fixture
def longest_bags(monkeypatch):
    """Of each sum in backward."""
    longest, embedding_bag = [], row_sums.embedding_bag

    def recording(rows, table, offsets, **options):
        longest.append(int(offsets.diff(append=torch.tensor([len(rows)])).max()))
        return embedding_bag(rows, table, offsets, **options)

    monkeypatch.setattr(row_sums, "embedding_bag", recording)
    return longest


@pytest.mark.parametrize("shape", SHAPES)
def test_values(two_levels, shape):
    assert verified("torch", tiny(batches=1, **SHAPES[shape])).samples_us


def test_no_bag_is_a_hot_rows_lookups(two_levels, longest_bags):
    verified("torch", tiny(batch_sizes=[[100]], rows=1, bag_size=100, batches=1))
    assert 100 <= max(longest_bags) <= 101


def test_only_the_cpu_sums_in_one_level(longest_bags):
    verified("torch", tiny(batch_sizes=[[100]], rows=1, bag_size=100, batches=1))
    assert max(longest_bags) == 10_000
    assert row_sums._sums_in_two_levels(torch.device("cuda"))


def test_the_host_never_reads_the_device():
    """A meta tensor has no values, so any read would raise."""
    bags, starts = (torch.empty(size, dtype=torch.int64, device="meta") for size in (1000, 3))
    per_bag = torch.empty(20, 8, device="meta")
    assert row_sums._two_level_sum(bags, per_bag, starts, None).shape == (3, 8)
