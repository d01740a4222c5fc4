"""What the runner may ask of a worker, and what they send each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from embbench.notes.note import Note
from embbench.report.explanation import Limits, Loads, Profile
from embbench.report.records import Gpu, GpuActivity, RankTimes, WorkloadRecord
from embbench.report.selftest import TimerReading
from embbench.report.settings import Settings
from embbench.worker.phases import PhaseGroup, grouped
from embbench.workload.footprint import Use
from embbench.workload.spec import Workload
from embbench.workload.summary import Traffic


def case_id(workload: str, backend: str, phase: str) -> str:
    return f"{workload}/{backend}/{phase}"


@dataclass(frozen=True)
class Job:
    """A backend on a workload. One process takes its phases in turn, on the same tables."""

    workload: Workload
    backend: str
    target: str  # module:name or /path/file.py:name
    phases: tuple[str, ...]
    settings: Settings

    def case_id(self, phase: str) -> str:
        return case_id(self.workload.name, self.backend, phase)

    def phase_groups(self) -> list[PhaseGroup]:
        return grouped(self.phases, self.settings.device, self.settings.cache)


@dataclass(frozen=True)
class DeviceFacts:
    device: str
    why: str  # for --device auto
    versions: dict[str, str]
    gpu: Gpu | None = None
    free_bytes: int | None = None
    unusable_gpu: str | None = None  # why a card that is there cannot be used


@dataclass(frozen=True)
class BackendSurvey:
    versions: dict[str, str]
    declined: dict[tuple[str, str], str | None]  # by workload name and phase
    simulated: bool = False
    uses_checkout: bool = False  # whether any of its code came from the worktree of a git: side
    load_error: str | None = None
    needs_gpu: bool = False
    # What it declares about the cases that it accepts. The notes are as `Backend` gives them.
    uses: dict[tuple[str, bool], Use] = field(default_factory=dict)  # by workload name and `trains`
    extra_work: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)  # as `declined`
    caveats: dict[str, dict[str, str]] = field(default_factory=dict)  # by workload name
    edge_notes: dict[tuple[str, str], list[Note]] = field(default_factory=dict)  # as `declined`

    def use(self, workload: Workload, trains: bool) -> Use:
        return self.uses.get((workload.name, trains), Use(trains))


@dataclass(frozen=True)
class Description:
    record: WorkloadRecord
    lookups: float
    traffic: dict[str, Traffic]  # by phase


def _by_probe(processes: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: [probes[name] for probes in processes] for name in processes[0]}


def _measured(over_processes: Callable[[list[Any]], Any], **default: Any) -> Any:
    return field(metadata={"over_processes": over_processes}, **default)


@dataclass(frozen=True)
class Measurement:
    """One process's figures for one case.

    Each goes into the field of `Case` with its name, combined over the processes as it declares.
    """

    samples_us: list[float] = _measured(list)
    probes_us: dict[str, float] = _measured(_by_probe)
    peak_memory_bytes: int | None = _measured(max)
    gpu_activity: GpuActivity | None = _measured(list, default=None)
    ranks: list[RankTimes] | None = _measured(list, default=None)
    device_samples_us: list[float] = _measured(list, default_factory=list)
    core_wait_share: float | None = _measured(list, default=None)


def combined(processes: list[Measurement]) -> dict[str, Any]:
    """Fields for a `Case`, from the processes that have a figure for each."""
    figures = {}
    for item in fields(Measurement):
        values = [getattr(process, item.name) for process in processes]
        if values := [value for value in values if value not in (None, [])]:
            figures[item.name] = item.metadata["over_processes"](values)
    if not all(process.device_samples_us for process in processes):  # pairs must stay in step
        figures.pop("device_samples_us", None)
    return figures


Measurements = dict[str, Measurement]  # by phase


@dataclass(frozen=True)
class Membership:
    """A worker's place in a `dist` job."""

    rank: int
    world_size: int
    shard_owners: list[list[int]]  # of each table's column shards
    group: str  # a name that only this round's workers use
    progress_file: str
    meeting_folder: Path | None  # without one, the workers meet in torchrun's store


@dataclass(frozen=True)
class Profiled:
    profile: Profile
    events: list[dict[str, Any]]  # in Chrome's trace format


@dataclass(frozen=True)
class DeduplicationTimes:
    """Of ways to one full batch, taken in turns: "repeated", "vbe", and perhaps its extremes."""

    lookups: dict[str, int]
    samples_us: dict[str, dict[str, list[float]]]  # by phase, then by way
    ranks: int
    captured_rank: int | None  # whose real inverse_indices were used


@dataclass(frozen=True)
class Failure:
    reason: str
    is_users_mistake: bool = False


class Service(ABC):
    """A worker implements these, and the client calls them, so that mypy checks both ends."""

    @abstractmethod
    def enter_side(self, variables: dict[str, str], import_path: tuple[Path, ...]) -> None:
        """The first call to a worker of a server that the sides of an `ab` share."""

    @abstractmethod
    def replaces_loaded_modules(self, import_path: tuple[Path, ...]) -> bool:
        """If so, this side needs a server of its own."""

    @abstractmethod
    def why_no_gpu(self, index: int) -> str | None:
        """Answered without opening a device."""

    @abstractmethod
    def find_device(self, wanted: str) -> DeviceFacts: ...

    @abstractmethod
    def survey_backend(self, target: str, workloads: list[Workload], device: str) -> BackendSurvey:
        """Load a backend, and ask it which cases it declines and what it declares of the rest."""

    @abstractmethod
    def describe(self, workload: Workload) -> Description: ...

    @abstractmethod
    def count_load(self, workload: Workload) -> Loads: ...

    @abstractmethod
    def time_deduplication(self, job: Job, with_extremes: bool) -> DeduplicationTimes:
        """`with_extremes` adds VBE with no repeats and with nothing else, for the break-even."""

    @abstractmethod
    def measure_limits(self, settings: Settings, row_bytes: int) -> Limits: ...

    @abstractmethod
    def read_timers(self, settings: Settings) -> list[TimerReading]:
        """Time work whose duration is known."""

    @abstractmethod
    def open(self, job: Job, member: Membership | None) -> None:
        """Build the job's tables and batches, for the calls below."""

    @abstractmethod
    def verify(self, phases: PhaseGroup, process: int) -> None:
        """Check these phases, and make them the ones to time."""

    @abstractmethod
    def sample(self, steady_errors: dict[str, float]) -> None:
        """Warm up, and take samples for as long as the settings say, or until each phase's median
        has no more than its relative error in `steady_errors`.
        """

    @abstractmethod
    def warm_up(self) -> float:
        """Returns the seconds that one iteration takes."""

    @abstractmethod
    def take_turn(self, samples: int, is_last: bool) -> None:
        """Take a few samples, while the other side of an `ab` waits."""

    @abstractmethod
    def finish(self) -> Measurements:
        """Check the timed calls, and the kernel once more."""

    @abstractmethod
    def profile(self, keep_events: bool) -> Profiled: ...
