"""How a run measures. Each setting is declared only here, and reaches workers in their task."""

import re
from dataclasses import dataclass

from embbench.errors import UserError
from embbench.options import option
from embbench.workload.values import choice, number, whole


def _device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value)):
        raise UserError(f"{str(value)!r} is none of auto, cpu, cuda and cuda:N")
    return str(value)


@dataclass(frozen=True)
class Settings:
    """How a run measures. A report holds them with `device` and `cache` decided."""

    device: str = option("auto", _device, "Where to run.", "auto|cpu|cuda[:N]")
    threads: int = option(1, whole(1, 4096), "CPU threads for the kernel.")
    processes: int = option(
        5,
        whole(1, 10_000),
        "Processes that time each case. More give a narrower interval. "
        "`ab` stops sooner once it is sure.",
    )
    time_s: float = option(
        0.2,
        number(0, 86_400),
        "How long each process times each case. Without this flag, `run` stops sooner once a "
        "process's median is steady.",
        "SECONDS",
        keyword="time",
        switches_off="stops_when_steady",
    )
    cache: str = option(
        "auto",
        choice("auto", "cold", "warm"),
        "cold flushes the cache before each sample; auto is cold on a GPU and warm on a CPU.",
        "auto|cold|warm",
    )
    timeout_s: float = option(
        600.0,
        number(0.001, 10**6),
        "Fail a case that takes a process longer.",
        "SECONDS",
        keyword="timeout",
    )
    stops_when_steady: bool = False  # if so, `time_s` is only the most
    # These two have no flag. An FBGEMM command line that is given as a workload sets them.
    min_samples: int = 1
    warmup_calls: int = 1

    @property
    def warm_up_s(self) -> float:
        """Spent before the sampling, on top of its time."""
        return self.time_s / 4
