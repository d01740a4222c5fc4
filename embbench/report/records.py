"""The report, as plain dataclasses. The JSON keys are these field names.

`caveats` are typed notes. The `warnings` or `notes` beside them are the same as plain sentences.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from embbench.notes import Note
from embbench.report.settings import Settings
from embbench.workload.summary import NO_MODEL, ModelPart, Params, Sharding, Traffic, VbeSaving

PARTS = ("lookup", "metadata", "bounds check", "layout", "optimizer", "other", "host overhead")

CONTROL = "control"  # the probe that is taken between the samples
CPU_PROBE = "cpu"  # the same work, timed only a few times in a process
# Among a case's operators, the time that none of them accounts for. On a GPU they are its kernels.
OUTSIDE_OPERATORS, OUTSIDE_KERNELS = "(outside operators)", "(outside kernels)"
Status = Literal["ok", "unsupported", "failed"]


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
class TableWork:
    """What one table is asked for in a step, by all ranks together."""

    features: float
    bags: float
    lookups: float
    distinct_rows: float


@dataclass(frozen=True)
class FusedCall:
    """A measured call, and its time by a cost model that was fitted to all the other calls."""

    tables: int
    measured_us: float
    predicted_us: float


@dataclass(frozen=True)
class CostModel:
    """The price of each unit of work, for one backend and one kind of kernel call."""

    name: str  # of the first workload that makes such calls
    backend: str
    layout: str
    placement: str
    forward_us: dict[str, float]  # by the terms of analysis.cost_model
    backward_us: dict[str, float] | None  # None if only forward was timed
    error: float  # the median over `calls`, as a share of the measured time
    calls: list[FusedCall]


@dataclass(frozen=True)
class TableTime:
    """What a whole table adds to a fused call in the job's mean step, by a cost model.

    Up to 0.2, a table was timed alone instead. It then has a range, and no `cost_model`.
    """

    workload: str  # the first that holds a shard of it
    table: str
    backend: str
    phase: str
    median_us: float
    low_us: float | None
    high_us: float | None
    share: float  # of all the tables' time
    lookups: int
    bytes_share: float  # of the same tables' counted bytes
    cost_model: str | None = None  # its name
    forward_us: float | None = None
    backward_us: float | None = None
    module: str = ""  # tells tables of one name apart
    dim: int | None = None
    owners: list[int] = field(default_factory=list)  # the ranks that were seen to hold it
    work: TableWork | None = None
    is_partial: bool = False  # only some of its row shards or copies were seen, and count here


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
    break_even_duplication: float | None  # None unless the measurements show where it lies
    is_captured: bool  # whether the repeats are real, at least on one rank
    basis: str  # where they come from, in words
    break_even_low: float | None = None
    break_even_high: float | None = None
    never_pays: bool = False  # VBE was shown slower even with nothing but repeats
    is_cpu_vbe: bool = False  # the backend says that its VBE on a CPU is unlike a GPU's


@dataclass(frozen=True)
class Explanation:
    """`twin`, `loads`, `profiles` and `padding` are measured only under --details."""

    workload: str  # the heaviest call of a model
    twin: str | None = None  # the same workload in the other layout
    loads: Loads | None = None
    profiles: dict[str, Profile] = field(default_factory=dict)  # by case id
    padding: list[PaddingCost] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    # These cover every workload of a model. The others are of its heaviest.
    tables: list[TableTime] = field(default_factory=list)  # for each backend, the costliest first
    deduplication: list[Deduplication] = field(default_factory=list)
    cost_models: list[CostModel] = field(default_factory=list)
    vbe_savings: list[VbeSaving] = field(default_factory=list)  # the largest first

    def model_of(self, table: TableTime) -> CostModel | None:
        key = table.cost_model, table.backend
        return next((each for each in self.cost_models if (each.name, each.backend) == key), None)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    l2_bytes: int
    multiprocessors: int
    compute_capability: str
    driver: str | None = None
    max_clock_mhz: int | None = None
    power_limit_w: float | None = None


@dataclass(frozen=True)
class Hardware:
    """`cores` and `memory_bytes` are what the run was allowed: in a container, its limits."""

    cpu: str
    architecture: str
    cores: float
    memory_bytes: int
    gpu: Gpu | None = None


@dataclass(frozen=True)
class Git:
    commit: str
    dirty: bool
    committed_at: int = 0  # Unix time
    depth: int | None = None  # commits up to this one; unknown in a shallow clone
    first_parents: tuple[str, ...] = ()  # the nearest, shortened; `history` tells branches by them

    @staticmethod
    def shortened(commit: str) -> str:
        return commit[:12]


@dataclass(frozen=True)
class Environment:
    device: str
    hardware: Hardware
    threads: int
    cache: str
    versions: dict[str, str]
    git: Git | None
    switches: dict[str, str]


@dataclass(frozen=True)
class WorkloadRecord:
    spec: dict[str, Any]
    inputs_sha256: str
    params: Params
    swept: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what its file lost, and what was assumed
    part: ModelPart | None = None
    caveats: list[Note] = field(default_factory=list)

    @property
    def in_model(self) -> ModelPart:
        return self.part or NO_MODEL


@dataclass(frozen=True)
class Interval:
    low_us: float
    high_us: float
    confidence: float


@dataclass(frozen=True)
class GpuActivity:
    """What one process saw on a GPU, sample by sample.

    Clocks and reasons are empty without NVML.
    """

    host_us: list[float]
    clock_mhz: list[int]
    throttled_samples: list[int]
    throttle_reasons: list[str]


@dataclass(frozen=True)
class RankTimes:
    """One rank's medians in one process of `dist`."""

    lookup_us: float
    exchange_us: float
    waiting_us: float


@dataclass(frozen=True)
class Straggler:
    rank: int
    slowest_in: int  # processes
    features: dict[str, float]  # its heaviest, as shares of its counted bytes
    balance_would_save_us: float


@dataclass(frozen=True)
class Case:
    """One workload, backend and phase.

    Samples, probes, GPU activity and ranks have an entry per process.
    """

    id: str
    workload: str
    backend: str
    phase: str
    status: Status
    reason: str | None = None
    simulated: bool = False  # an interpreter ran it, so its times mean nothing
    median_us: float | None = None
    interval: Interval | None = None
    host_median_us: float | None = None
    lookups: float | None = None
    lookups_per_s: float | None = None
    gb_per_s: float | None = None
    unique_gb_per_s: float | None = None
    rate_clock: Literal["call", "device"] | None = None  # the time that these three rates are over
    bytes: Traffic | None = None
    peak_memory_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)
    caveats: list[Note] = field(default_factory=list)
    extra_work: list[Note] = field(default_factory=list)  # that other backends may not do
    probes_us: dict[str, list[float]] = field(default_factory=dict)
    samples_us: list[list[float]] = field(default_factory=list)
    gpu_activity: list[GpuActivity] = field(default_factory=list)
    ranks: list[list[RankTimes]] = field(default_factory=list)
    straggler: Straggler | None = None
    unseen_us: float | None = None  # up to method 2, whose batches repeated: a new one's time
    # On a GPU, the time without the delay of launching. A backend that waits for the GPU has none.
    device_median_us: float | None = None
    device_interval: Interval | None = None
    device_samples_us: list[list[float]] = field(default_factory=list)
    # How much of its sampling each process spent waiting for a core. The waits are not in the
    # samples, but the caches cooled meanwhile.
    core_wait_share: list[float] = field(default_factory=list)
    # Where `ab` profiled the case: how a call's time is divided among its operators.
    operators_us: dict[str, float] = field(default_factory=dict)

    @property
    def time_us(self) -> float:
        return self.median_us or 0

    @property
    def is_timed(self) -> bool:
        return self.status == "ok" and not self.simulated


@dataclass(frozen=True)
class Pairing:
    """Marks one side of an `ab`. Sample i of process p was taken in turn with the other side's."""

    session: str
    side: Literal["base", "head"]
    label: str
    looks: int  # interim analyses and the final one, which share the error rate
    # Of a backend: side, whose cases match the other side's whatever its backend.
    backend: str | None = None
    checkout_unused: bool = False  # a git: side from whose worktree nothing was imported
    pairs_per_server: int = 1  # consecutive pairs that were forked from the same two servers

    @property
    def kind(self) -> str:
        """git, python, backend, env or set."""
        return self.label.partition(":")[0]

    @property
    def assigns(self) -> str:
        """The variable of an env: side, or the field of a set: side."""
        name = self.label.partition(":")[2].partition("=")[0]
        return {"env": name, "set": name.replace("-", "_")}.get(self.kind, "")


@dataclass(frozen=True)
class OwnerTotal:
    """A rank's calls together, each as often as it is made. It has no time unless they all have."""

    owner: int
    calls: int
    median_us: float | None
    interval: Interval | None
    predicted_us: float | None  # by the planner, for this phase's compute
    table_bytes: int | None = None


@dataclass(frozen=True)
class ModelTimes:
    """A model's ranks side by side, for one backend and phase."""

    model: str
    backend: str
    phase: str
    ranks: list[OwnerTotal]
    slowest_rank: int | None = None  # None unless the model is whole, and one rank clearly leads
    slowest_in: int = 0  # rounds of processes
    rounds: int = 0
    predicted_slowest_rank: int | None = None  # among the same ranks
    rank_correlation: float | None = None  # Spearman's, of measured and predicted times
    by_order_only: bool = True  # scaled or on a CPU, so unlike the prediction in size


@dataclass(frozen=True)
class Report:
    format: Literal["embbench.report"]
    version: int
    complete: bool
    created: str
    environment: Environment
    settings: Settings
    workloads: dict[str, WorkloadRecord]
    cases: list[Case]
    warnings: list[str] = field(default_factory=list)
    pairing: Pairing | None = None
    limits: Limits | None = None
    explanation: Explanation | None = None
    sharding: Sharding | None = None
    method: int = 1  # see embbench.version
    models: list[ModelTimes] = field(default_factory=list)
    caveats: list[Note] = field(default_factory=list)

    @property
    def gpu(self) -> Gpu | None:
        return self.environment.hardware.gpu

    @property
    def git(self) -> Git | None:
        return self.environment.git

    @property
    def commit(self) -> str | None:
        return self.git.commit if self.git else None

    @property
    def is_dirty(self) -> bool:
        return bool(self.git and self.git.dirty)

    @property
    def timed_cases(self) -> list[Case]:
        return [case for case in self.cases if case.is_timed]

    def input_notes(self) -> list[Note]:
        return [note for record in self.workloads.values() for note in record.caveats]


@dataclass(frozen=True)
class Check:
    """This and the next two are what `selftest` finds."""

    name: str
    status: Literal["ok", "skipped", "failed"]
    detail: str


@dataclass(frozen=True)
class TimerReading:
    timer: Literal["call", "device"]
    work: str
    expected_us: float
    read_us: float | None  # None if the timer gave no time


@dataclass(frozen=True)
class SelfTest:
    passed: bool
    device: str
    gpu: Gpu | None
    why_no_gpu: str | None
    system: str
    versions: dict[str, str]
    checks: list[Check]
    timer_readings: list[TimerReading]
    report: Report | None  # None if no benchmark could start
