"""What the runner and its workers send each other. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embbench.report.records import Case, Gpu, GpuActivity, RankTimes, Status, WorkloadRecord
from embbench.report.settings import Settings
from embbench.workload.byte_counts import Need
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload
from embbench.workload.summary import Traffic


def case_id(workload: str, backend: str, phase: str) -> str:
    return f"{workload}/{backend}/{phase}"


@dataclass(frozen=True)
class Task:
    """A backend on a workload. One process takes its phases in turn, on the same tables."""

    workload: Workload
    backend: str
    target: str  # module:name or /path/file.py:name
    phases: tuple[str, ...]
    settings: Settings
    is_default: bool = False  # nobody named the backend, so its library may be absent
    # For `explain`: each rank's inverse_indices, if the output is to be expanded to the full batch.
    inverse_indices: Sequence[Ints] = ()
    # For `dist`, whose workload is a whole model: all ranks' calls, and the ranks that hold their
    # tables in the same memory as this one.
    calls: Sequence[Workload] = ()
    ranks_here: Sequence[int] = ()

    def case_id(self, phase: str) -> str:
        return case_id(self.workload.name, self.backend, phase)

    def case(self, phase: str, status: Status = "ok", reason: str | None = None) -> Case:
        return Case(self.case_id(phase), self.workload.name, self.backend, phase, status, reason)


@dataclass(frozen=True)
class DeviceFacts:
    device: str
    why: str  # for --device auto
    versions: dict[str, str]
    gpu: Gpu | None = None
    free_bytes: int | None = None
    unusable_gpu: str | None = None  # why a card that is there cannot be used


@dataclass(frozen=True)
class Measurement:
    """One process's figures for one case. `PlannedCase.result` puts them into the report."""

    samples_us: list[float]
    probes_us: dict[str, float]
    peak_memory_bytes: int | None
    gpu_activity: GpuActivity | None = None
    ranks: list[RankTimes] | None = None
    device_samples_us: list[float] = field(default_factory=list)
    core_wait_share: float | None = None
    simulated: bool = False  # an interpreter ran the kernel


Measurements = dict[str, Measurement]  # by phase


@dataclass
class PlannedCase:
    """A worker's survey makes it, and the runner adds its measurements or its failure."""

    record: Case  # with its notes or its reason, and without times. It is "ok" while it can run
    need: Need = Need()
    uses_checkout: bool = False  # whether the code of a git: side's commit decides how it goes
    measurements: list[Measurement] = field(default_factory=list)  # one from each process
    has_failed_once: bool = False

    @property
    def is_open(self) -> bool:
        return self.record.status == "ok"

    def close(self, status: Status, reason: str) -> None:
        """It loses its notes and its times."""
        case = self.record
        self.record = Case(case.id, case.workload, case.backend, case.phase, status, reason)

    def result(self) -> Case:
        """If it is open, a process must have measured it."""
        if not self.is_open:
            return self.record

        def each(figure: str) -> list[Any]:
            values = (getattr(process, figure) for process in self.measurements)
            return [value for value in values if value is not None]

        probes_us, device_samples_us = each("probes_us"), each("device_samples_us")
        return replace(
            self.record,
            samples_us=each("samples_us"),
            probes_us={name: [probes[name] for probes in probes_us] for name in probes_us[0]},
            peak_memory_bytes=max(each("peak_memory_bytes"), default=None),
            gpu_activity=each("gpu_activity"),
            ranks=each("ranks"),
            core_wait_share=each("core_wait_share"),
            simulated=self.record.simulated or any(each("simulated")),
            # Of every process or of none, since the two sides of an `ab` must stay in step.
            device_samples_us=device_samples_us if all(device_samples_us) else [],
        )


@dataclass(frozen=True)
class Survey:
    """What one backend says about some tasks."""

    cases: dict[str, PlannedCase]  # by id
    versions: dict[str, str] = field(default_factory=dict)
    needs_gpu: bool = False


@dataclass(frozen=True)
class Description:
    record: WorkloadRecord
    lookups: float
    traffic: dict[str, Traffic]  # by phase


@dataclass(frozen=True)
class Membership:
    """A worker's place among the ranks of `dist`."""

    rank: int
    world_size: int
    calls: Sequence[Workload]  # of this rank, with their ids
    group: str  # a name that only this round's workers use
    progress_file: str
    meeting_folder: Path | None  # without one, the workers meet in torchrun's store


@dataclass(frozen=True)
class Failure:
    reason: str
    is_users_mistake: bool = False
