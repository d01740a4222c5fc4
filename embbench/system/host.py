"""This machine as the run may use it: inside a container, the container's limits count."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from embbench.report.records import Gpu, Hardware

_ROOT = Path("/")


def hardware(gpu: Gpu | None) -> Hardware:
    model = re.search(r"^model name\s*:\s*(.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    memory = min([_physical_memory(), *(limit for limit, _ in memory_limits())])
    return Hardware(
        model[1] if model else platform.processor() or "unknown",
        platform.machine(),
        cores(),
        memory,
        gpu,
    )


def available_memory() -> int:
    found = re.search(r"^MemAvailable:\s*(\d+) kB", _read(Path("/proc/meminfo")), re.MULTILINE)
    return min(
        [
            int(found[1]) * 1024 if found else _physical_memory(),
            *(max(0, limit - used) for limit, used in memory_limits()),
        ]
    )


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cores(root: Path = _ROOT) -> float:
    allowed: list[float] = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    for group in _control_groups("cpu", root):
        words = (
            _read(group / "cpu.max")
            or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        )
        if quota := re.fullmatch(r"(\d+) (\d+)", words):
            allowed.append(int(quota[1]) / int(quota[2]))
    return float(min(allowed))


def memory_limits(root: Path = _ROOT) -> Iterator[tuple[int, int]]:
    """Each enclosing control group's limit, and its use less the file cache that it would give up."""
    for group in _control_groups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stats = dict(re.findall(r"(\w+) (\d+)", _read(group / "memory.stat")))
            cache = sum(
                int(stats.get(f"total_{key}", stats.get(key, 0)))
                for key in ("inactive_file", "active_file")
            )
            yield int(limit), max(0, int(used) - cache)


def oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)", _read(Path("/proc/vmstat")), re.MULTILINE)
    return int(found[1]) if found else 0


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
