"""The main workload and the helpers that the sections of speed.py share."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from fbgemm_vbe import BAG, BATCH_SIZES, DIM, ROWS, ZIPF

from embbench.workload.build import build, parse_fields

FIELDS = {
    "batch_sizes": ",".join(map(str, BATCH_SIZES)),
    "rows": ROWS,
    "dim": DIM,
    "bag_size": BAG,
    "zipf": ZIPF,
}
WORK = build(parse_fields(FIELDS))
CPU = torch.device("cpu")
EMBBENCH = [sys.executable, "-m", "embbench"]


def in_turns(repeats: int, *calls: Callable[[], object]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for times, call in zip(seconds, calls, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def execute(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def flags(fields: dict[str, object]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
