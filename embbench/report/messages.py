"""What the runner and its workers send each other."""

from dataclasses import dataclass

from embbench.report.records import Gpu, GpuActivity, Settings, WorkloadRecord
from embbench.workload.spec import Workload
from embbench.workload.traffic import Traffic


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


@dataclass(frozen=True)
class Failure:
    reason: str
    is_users_mistake: bool = False
