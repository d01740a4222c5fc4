"""What the runner and its workers send each other."""

from dataclasses import dataclass
from typing import Any

from embbench.report.explanation import Profile
from embbench.report.records import Gpu, GpuActivity, RankTimes, Settings, WorkloadRecord
from embbench.workload.spec import Workload
from embbench.workload.summary import Traffic


@dataclass(frozen=True)
class Job:
    """A backend on a workload. One process takes its phases in turn, so the tables are built once for both."""

    workload: Workload
    backend: str
    target: str
    phases: tuple[str, ...]
    settings: Settings

    def case_id(self, phase: str) -> str:
        return f"{self.workload.name}/{self.backend}/{phase}"


@dataclass(frozen=True)
class DeviceFacts:
    device: str
    why: str  # for --device auto
    versions: dict[str, str]
    gpu: Gpu | None = None
    free_bytes: int | None = None


@dataclass(frozen=True)
class BackendSurvey:
    versions: dict[str, str]
    declined: dict[tuple[str, str], str | None]  # by workload name and phase
    simulated: bool = False
    uses_checkout: bool = False  # whether any of its code came from the worktree of a git: side


@dataclass(frozen=True)
class Description:
    record: WorkloadRecord
    lookups: float
    traffic: dict[str, Traffic]  # by phase


@dataclass(frozen=True)
class Measurement:
    """One process's samples of one case."""

    samples_us: list[float]
    probes_us: dict[str, float]
    peak_memory_bytes: int | None
    gpu_activity: GpuActivity | None = None
    ranks: list[RankTimes] | None = None


@dataclass(frozen=True)
class Membership:
    """A worker's place in a `dist` job."""

    rank: int
    world_size: int
    owners: list[int]
    group: str  # a name that only this round's workers use
    progress_file: str


@dataclass(frozen=True)
class RankMeasurement:
    samples_us: list[float]
    probes_us: dict[str, float]
    peak_memory_bytes: int | None
    lookup_us: float
    exchange_us: float
    waiting_us: float


@dataclass(frozen=True)
class Profiled:
    profile: Profile
    events: list[dict[str, Any]]  # in Chrome's trace format


@dataclass(frozen=True)
class Failure:
    reason: str
    is_users_mistake: bool = False
