"""What is counted of a workload: its params and its bytes. Reports store these as they are."""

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
    table_name: str | None = None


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


@dataclass(frozen=True)
class Traffic:
    """Bytes per call. `unique_total` counts every row once, as if the cache never missed twice."""

    weights: int
    unique_weights: int
    indices: int
    offsets: int
    per_sample_weights: int
    output: int
    gradients: int
    weights_written: int
    optimizer_state: int
    total: int
    unique_total: int


@dataclass(frozen=True)
class Shard:
    """One owning rank's load in the first batch.

    `heaviest_features` are shares of its `lookup_bytes`.
    """

    rank: int
    tables: list[int]
    features: int
    table_bytes: int
    lookups: int
    lookup_bytes: int
    sent_bytes: int
    received_bytes: int
    heaviest_features: dict[str, float]


@dataclass(frozen=True)
class Sharding:
    plan: str
    world_size: int
    owners: list[int]  # the rank of each table
    ranks: list[Shard]
    basis: str = "counted, not timed"
