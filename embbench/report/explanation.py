"""What `explain` adds to a report."""

from dataclasses import dataclass, field

PARTS = ("lookup", "metadata", "bounds check", "layout", "optimizer", "other", "host overhead")


@dataclass(frozen=True)
class Limits:
    """What this machine's memory gave, at the run's thread count, on a buffer well above its
    caches.
    """

    buffer_bytes: int
    stream_gb_per_s: float  # a copy, counting what it reads and what it writes
    random_row_gb_per_s: float
    row_bytes: int


@dataclass(frozen=True)
class Share:
    name: str
    part: str
    share: float


@dataclass(frozen=True)
class Profile:
    """From a pass under the profiler, which slows a call and never feeds its headline time."""

    calls: int
    profiled_us: float
    parts: dict[str, float]  # shares of the call, by PARTS
    operators: list[Share]  # shares of the call, on the host
    kernels: list[Share]  # shares of the call, on a GPU


@dataclass(frozen=True)
class Load:
    """Counted from the first batch's offsets, not timed. `bytes` are those that forward moves."""

    name: str
    bags: int
    lookups: int
    bytes: int


@dataclass(frozen=True)
class Reuse:
    """The rows that one batch looks up between `times_from` and `times_to` times."""

    times_from: int
    times_to: int
    rows: int
    lookups: int


@dataclass(frozen=True)
class Loads:
    by_feature: list[Load]
    by_rank: list[Load]
    reuse: list[Reuse]


@dataclass(frozen=True)
class PaddingCost:
    """The same lookups both ways. The ratio is padded over VBE."""

    backend: str
    phase: str
    vbe_us: float
    padded_us: float
    ratio: float
    low: float | None
    high: float | None
    vbe_output_bytes: int
    padded_output_bytes: int
    vbe_peak_bytes: int | None
    padded_peak_bytes: int | None


@dataclass(frozen=True)
class TableTime:
    """One table's lookups, timed in a kernel call of their own."""

    workload: str
    table: str
    backend: str
    phase: str
    median_us: float
    low_us: float | None
    high_us: float | None
    share: float  # of the times of all the tables that were timed
    lookups: int
    bytes_share: float  # of the same tables' counted bytes


@dataclass(frozen=True)
class Deduplication:
    """VBE and its expansion to the full batch, against looking every sample up.

    The ratio is repeated over VBE. A duplication is the repeated lookups over VBE's.
    """

    workload: str
    backend: str
    phase: str
    vbe_us: float
    repeated_us: float
    ratio: float
    low: float | None
    high: float | None
    vbe_lookups: int
    repeated_lookups: int
    duplication: float
    break_even_duplication: float | None  # None if VBE is slower at any
    is_captured: bool  # whether the repeats are real, at least on one rank
    basis: str  # where they come from, in words


@dataclass(frozen=True)
class Explanation:
    workload: str
    twin: str  # the same workload in the other layout
    loads: Loads
    profiles: dict[str, Profile]  # by case id
    padding: list[PaddingCost] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    # These two cover every workload of a model. The others are of its heaviest.
    tables: list[TableTime] = field(default_factory=list)
    deduplication: list[Deduplication] = field(default_factory=list)
