"""What is counted of a workload: its params and its bytes. Reports store these as they are."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from embbench.notes import Note

HOTTEST_ROWS = 20  # as many as FBGEMM's reporter keeps
Measure = Literal["batch size", "lookups"]


@dataclass(frozen=True)
class Stats:
    """`std` is the sample standard deviation, and 0 for a single value.

    Batch sizes have percentiles. Over several steps, `total` is that of the typical one. Bag sizes
    have only that and their mean, if a log counts the lookups and does not say how they spread.
    """

    mean: float
    std: float | None
    min: int | None
    max: int | None
    total: int
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class Sizes:
    batch_size: Stats


@dataclass(frozen=True)
class RankParams:
    batch_size: Stats
    busiest_in: int | None = None  # steps in which it had more work than any other rank


@dataclass(frozen=True)
class WorstStep:
    """What made the worst step so: its busiest rank, and the feature that rose most there."""

    rank: int | None  # None if the input does not tell the ranks' batches apart
    work: float  # of that rank, or else of the mean rank
    typical_work: float  # of the busiest rank in the typical step, or else of the mean rank
    feature: str
    feature_work: float
    usual_feature_work: float  # on that rank, as the median over the steps
    batch_size_per_feature_per_rank: list[list[int]]


@dataclass(frozen=True)
class Drift:
    """A feature's mean on one rank in the first tenth of the steps, and in the last tenth."""

    feature: str
    measure: Measure
    before: float
    after: float


def distance_between(before: float, after: float) -> float:
    """How far a size has moved. Doubling is as far as halving."""
    if before == after:
        return 0.0
    return round(abs(math.log(after / before)), 9) if before and after else math.inf


@dataclass(frozen=True)
class VbeSaving:
    """What a step would save by looking each of a feature's distinct bags up once for each rank."""

    feature: str
    duplication: float
    lookups: int
    saved_lookups: int
    saved_bytes: int  # of ids and pooled rows in forward's exchanges, for a table on one rank


@dataclass(frozen=True)
class OwnerLoad:
    """The lookups in the tables that one rank holds, whichever rank's samples they are for."""

    rank: int
    lookups: int  # in all steps
    in_typical_step: int
    in_worst_step: int


@dataclass(frozen=True)
class FeatureParams:
    name: str
    table: int
    rows: int | None
    dim: int | None
    batch_size: Stats
    bag_size: Stats | None = None
    indices: int | None = None
    unique_rows: int | None = None
    table_name: str | None = None
    zipf: float | None = None  # the exponent under which as many distinct rows are expected
    hottest_share: float | None = None  # of the lookups, that go to the hottest rows together
    drift: float | None = None  # the mean size in the last tenth of the steps over the first's
    hottest_rows: list[float] = field(default_factory=list)  # each one's share
    lookups: Stats | None = None  # as `batch_size`, where the source counts them
    lookups_drift: float | None = None
    duplication: float | None = None  # its lookups over those of its distinct bags, if ids are real


@dataclass(frozen=True)
class Params:
    """Statistics of batch sizes and lookups are over all steps. The rest is of the typical step.

    What a source of sizes alone does not say is None. A report's params have everything.
    """

    features: int
    tables: int
    ranks: int
    batch_size_per_feature_per_rank: list[list[int]]
    batch_size: Stats
    per_feature: list[FeatureParams]
    per_rank: list[RankParams]
    per_batch: list[Sizes]  # empty for a long job
    bag_size: Stats | None
    indices: int | None
    padding_waste: float  # the share of empty bags, were every feature padded to the largest
    rank_imbalance: float  # the largest rank's bags over the mean rank's
    table_bytes: int | None
    steps: int | None = None  # None in a report from before 0.3, which describes its first batch
    typical_step: int | None = None
    worst_step: int | None = None  # None if part of its model is missing
    work: Literal["bags", "lookups"] | None = None  # what those two go by
    worst: WorstStep | None = None
    busiest_rank: int | None = None  # if one is the busiest far more often than chance allows
    per_owner: list[OwnerLoad] = field(default_factory=list)  # of a captured model
    lookups: Stats | None = None
    drifting: list[Drift] = field(default_factory=list)  # beyond chance, the furthest first
    drift_steps: int | None = None  # the steps in which each feature's work was counted
    frequency: float = 1.0  # the share of its model's steps in which this call is made
    vbe_savings: list[VbeSaving] = field(default_factory=list)  # the largest first

    @property
    def is_job(self) -> bool:
        return (self.steps or 1) > 1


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
class RankLoad:
    """One owning rank's load in the typical step.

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
    owners: list[int]  # the rank of each table, or of its first columns
    ranks: list[RankLoad]
    basis: str = "counted, not timed"
    shard_owners: list[list[int]] = field(default_factory=list)  # of each table's shards
    table_names: list[str] = field(default_factory=list)
    # Of each table, as a plan file gives it: its sharding, and how many column shards it has.
    shardings: list[str] = field(default_factory=list)
    column_shards: list[int] = field(default_factory=list)
    caveats: list[Note] = field(default_factory=list)  # in a report, its workload has them
    # The groups of ranks that each hold all the tables. An owner is a place in each group.
    replicas: list[list[int]] = field(default_factory=list)
    # Unless all tables are alike: each one's `module` and `call`, and the kernel fields in which it
    # differs from the workload.
    table_settings: list[dict[str, Any]] = field(default_factory=list)
    copies_are_dense: bool = True  # whether data-parallel tables run on FBGEMM's dense module


@dataclass(frozen=True)
class Prediction:
    """A rank's time for one iteration, by TorchRec's planner. Only the total has communication."""

    total_us: float
    forward_us: float | None = None
    backward_us: float | None = None


@dataclass(frozen=True)
class Shard:
    """The rows and columns of a table that one rank holds. Before 0.4, reports stored only the
    first five fields.
    """

    table: str
    module: str
    dim: int  # of the whole table
    share: float = 1.0  # of the table's lookups, which a column shard sees all of
    is_copy: bool = False  # data-parallel, so it sees only that share of the bags too
    rows: int = 0  # of the whole table
    sharding: str = "table-wise"
    rank: int = 0  # among the ranks that hold one replica of the model
    row_range: tuple[int, int] = (0, 0)
    column_range: tuple[int, int] = (0, 0)
    call: str = ""  # where a step looks the table up again: "call2" and so on

    @property
    def width(self) -> int:
        return self.column_range[1] - self.column_range[0]


@dataclass(frozen=True)
class ModelPart:
    """Marks a workload as one of the kernel calls of a model."""

    model: str
    owner: int | None = None  # the rank that makes the call
    calls: int = 1  # how many calls that rank makes
    prediction: Prediction | None = None  # for the whole rank
    is_scaled: bool = False  # if so, the prediction is for another size
    is_unsharded: bool = False  # a plan's tables whole, which no rank holds
    # A rank's batch size, where the planner gives features other numbers of bags.
    batch_size: int | None = None
    origins: tuple[Shard, ...] = ()  # for each table, in a report
    frequency: float = 1.0  # the share of the model's steps in which the call is made
    ranks: int = 0  # how many ranks of the model make calls, if that is known

    def __bool__(self) -> bool:
        return bool(self.model)


NO_MODEL = ModelPart("")  # of a workload that stands alone
