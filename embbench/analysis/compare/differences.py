"""What is not the same in two reports."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from embbench.notes.note import Note
from embbench.notes.results import ComparisonNote
from embbench.report.records import Report, WorkloadRecord
from embbench.workload.spec import FIELDS, Workload


@dataclass(frozen=True)
class Difference:
    what: str
    base: str
    head: str
    blocks: bool  # the times would not be comparable

    def __str__(self) -> str:
        return f"{self.what}: {self.base} -> {self.head}"


class WorkDifference(Difference):
    """In a workload's inputs, or in a field of its kernel."""


def machine(report: Report) -> dict[str, str]:
    """All that must be equal for two times to be comparable.

    A host's memory size does not have to be.
    """
    environment, hardware = report.environment, report.environment.hardware
    return {
        "device": f"{hardware.gpu.name}, {hardware.gpu.multiprocessors} SMs"
        if hardware.gpu
        else "cpu",
        "processor": f"{hardware.cpu} ({hardware.architecture}, {hardware.cores:g} cores)",
        "threads": str(environment.threads),
        "cache mode": environment.cache,
        "launch": f"{report.sharding.world_size} real ranks" if report.sharding else "one process",
    }


def work(record: WorkloadRecord) -> dict[str, str]:
    """All that must be equal for two cases to be the same work."""
    kernel = [name for name, info in FIELDS.items() if info.group == "kernel"]
    return {"inputs": record.inputs_sha256[:16]} | {
        n: str(record.spec.get(n, getattr(Workload, n))) for n in kernel
    }


def _software(report: Report) -> dict[str, str]:
    environment = report.environment
    software = {}
    if git := environment.git:
        software["commit"] = f"{git.commit[:8]}+dirty" if git.dirty else git.commit[:8]
    if report.sharding:
        software["plan"] = report.sharding.plan
    software |= environment.versions | environment.switches
    if (gpu := environment.hardware.gpu) and gpu.driver:
        software["driver"] = gpu.driver
    return software


def differences(base: Report, head: Report, *, work_blocks: bool = True) -> Iterator[Difference]:
    yield from _differing(machine(base), machine(head), blocks=True)
    if base.method != head.method:
        yield Difference("method", str(base.method), str(head.method), blocks=True)
    for name in sorted(base.workloads.keys() & head.workloads.keys()):
        for each in _differing(work(base.workloads[name]), work(head.workloads[name])):
            yield WorkDifference(f"{name} {each.what}", each.base, each.head, blocks=work_blocks)
    yield from software_differences(base, head)
    yield from _differing(_other_settings(base), _other_settings(head))


def _other_settings(report: Report) -> dict[str, str]:
    """Any setting that `machine` does not hold, and that does more than gather more samples."""
    known = (
        "device",
        "threads",
        "cache",
        "processes",
        "time_s",
        "timeout_s",
        "min_samples",
        "stops_when_steady",
    )
    return {name: str(value) for name, value in vars(report.settings).items() if name not in known}


def software_differences(base: Report, head: Report) -> Iterator[Difference]:
    return _differing(_software(base), _software(head))


def _differing(
    base: dict[str, str], head: dict[str, str], *, blocks: bool = False
) -> Iterator[Difference]:
    for name in base | head:
        if base.get(name) != head.get(name):
            yield Difference(name, base.get(name, "none"), head.get(name, "none"), blocks)


def method_notes(reports: Iterable[Report]) -> list[Note]:
    methods = sorted({report.method for report in reports})
    if len(methods) < 2:
        return []
    return [ComparisonNote.SEVERAL_METHODS.note(methods=" and ".join(map(str, methods)))]
