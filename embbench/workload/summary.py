"""What the params reporter finds. Reports store these records as they are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """`std` is the sample standard deviation, and 0 for a single value."""

    mean: float
    std: float
    min: int
    max: int
    total: int


@dataclass(frozen=True)
class Sizes:
    batch_size: Stats


@dataclass(frozen=True)
class FeatureParams:
    name: str
    table: int
    rows: int
    dim: int
    batch_size: Stats
    bag_size: Stats
    indices: int
    unique_rows: int


@dataclass(frozen=True)
class Params:
    """Statistics of a workload's first batch. `per_batch` shows how the others differ in size."""

    features: int
    tables: int
    ranks: int
    batch_size_per_feature_per_rank: list[list[int]]
    batch_size: Stats
    per_feature: list[FeatureParams]
    per_rank: list[Sizes]
    per_batch: list[Sizes]
    bag_size: Stats
    indices: int
    padding_waste: float  # the share of empty bags, were every feature padded to the largest
    rank_imbalance: float  # the largest rank's bags over the mean rank's
    table_bytes: int
