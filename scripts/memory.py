"""Prints the memory that the fit check counts beside the measured peak, on a Linux CPU.

    python scripts/memory.py [WORD...]

With words, only the cases whose label holds one of them run.
"""

import re
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from embbench.backends.registry import target_of
from embbench.report.settings import Settings
from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.worker.messages import Task
from embbench.worker.survey import survey_backend

FORWARD, TRAINING = "forward", "backward"
LONG_BAGS = "features=1 batch_size=100000 bag_size=100 dim=8"
SHORT_BAGS = "features=1 batch_size=3000000 bag_size=1 dim=8"
WIDE = "features=4 ranks=4 batch_size=4096 bag_size=2 dim=256 rows=50000"
CRITEO = "criteo-kaggle max_rows=1000000"
MLPERF = "mlperf-dlrm-v2 max_rows=50000 batch_size=1024 batch_std=256"
SMALL = "small rows=1000000"


@dataclass(frozen=True)
class Case:
    workload: str  # a preset, and field=value
    backend: str
    phase: str

    @property
    def label(self) -> str:
        return f"`{self.workload}` | {self.backend} | {self.phase}"


CASES = [
    Case(LONG_BAGS, "torch", FORWARD),
    Case(LONG_BAGS, "torch", TRAINING),
    Case(LONG_BAGS, "fbgemm", TRAINING),
    Case(SHORT_BAGS, "torch", TRAINING),
    Case(WIDE, "torch", FORWARD),
    Case(f"{WIDE} optimizer=sgd", "torch", TRAINING),
    Case(f"{WIDE} optimizer=adam", "torch", TRAINING),
    Case(f"{WIDE} optimizer=sgd", "fbgemm", TRAINING),
    Case(MLPERF, "torch", FORWARD),
    Case(MLPERF, "torch", TRAINING),
    Case(MLPERF, "fbgemm", FORWARD),
    Case(MLPERF, "fbgemm", TRAINING),
    Case(f"{CRITEO} optimizer=adam", "torch", TRAINING),
    Case(CRITEO, "fbgemm", FORWARD),
    Case(SMALL, "fbgemm", TRAINING),
    Case("small rows=500000 optimizer=adagrad", "torch", TRAINING),
]


def parsed(case: Case) -> WorkloadOptions:
    words = case.workload.split()
    fields = dict(word.split("=") for word in words if "=" in word)
    return WorkloadOptions(tuple(word for word in words if "=" not in word), fields)


def estimate_bytes(case: Case) -> float:
    target, workload = target_of(case.backend), load(parsed(case))[0]
    task = Task(workload, case.backend, target, (case.phase,), Settings("cpu"))
    (planned,) = survey_backend(target, [task]).cases.values()
    return planned.need.table_bytes + planned.need.batch_bytes


@cache
def peak_bytes(case: Case) -> int:
    """The highest VmHWM among the run's processes."""
    options = parsed(case)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.overrides.items()]
    flags += [f"--backend={case.backend}", f"--phase={case.phase}"]
    flags += ["--device=cpu", "--processes=1", "--time=0"]
    command = [sys.executable, "-m", "embbench", "run", *options.sources, *flags]
    peak = 0
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as out:
            run = psutil.Popen([*command, "-o", f"{folder}/run.json"], stdout=out, stderr=out)
        while run.poll() is None:
            with suppress(psutil.Error, OSError):  # a process may end at any moment
                peak = max([peak, *map(high_water_bytes, run.children(recursive=True))])
            time.sleep(0.05)
        if run.returncode:
            raise RuntimeError(f"{case.label} failed:\n{log.read_text()}")
    return peak


def high_water_bytes(process: psutil.Process) -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) * 1024 if match else 0


def print_row(case: Case) -> None:
    empty = Case("features=1 batch_size=1 rows=10", case.backend, TRAINING)
    estimate, peak = estimate_bytes(case), peak_bytes(case) - peak_bytes(empty)
    figures = f"{estimate / 1e6:,.0f} | {peak / 1e6:,.0f} | {peak / estimate:.2f}"
    print(f"| {case.label} | {figures} |", flush=True)


def main(words: list[str]) -> None:
    print("| workload | backend | phase | estimate, MB | peak, MB | peak / estimate |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    for case in CASES:
        if not words or any(word in case.label for word in words):
            print_row(case)


if __name__ == "__main__":
    main(sys.argv[1:])
