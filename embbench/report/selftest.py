"""What `selftest` finds."""

from dataclasses import dataclass
from typing import Literal

from embbench.report.records import Gpu, Report


@dataclass(frozen=True)
class Check:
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
