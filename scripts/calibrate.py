"""Measures how often `compare` and `ab` cry wolf, and how often they catch a planted slowdown of
the real kernels.

    .venv/bin/python scripts/calibrate.py FOLDER

Takes about 40 minutes. Trials are kept in FOLDER, so an interrupted calibration goes on where it
stopped.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import permutations, product
from pathlib import Path

from embbench import compare, load_report

RUNS = {1.0: 20, 1.5: 6, 3.0: 4}  # separate runs of four cases, by slowdown
CASES = list(product(["planted:Fbgemm", "planted:Torch"], ["forward", "backward"]))


@dataclass(frozen=True)
class AbTrials:
    slowdown: float
    tolerance: str
    count: int

    def path(self, folder: Path, trial: int) -> Path:
        return folder / f"ab-{self.slowdown}-{self.tolerance}-{trial}"


AB = [
    AbTrials(1.0, "5%", 40),
    AbTrials(1.1, "5%", 20),
    AbTrials(1.0, "1%", 8),
    AbTrials(1.03, "1%", 12),
    AbTrials(1.02, "1%", 4),
]


def embbench(*arguments: object, slowdown: float = 1.0) -> str:
    environment = os.environ | {"PLANTED_SLOWDOWN": str(slowdown)}
    command = [
        sys.executable,
        "-m",
        "embbench",
        *map(str, arguments),
        "--device=cpu",
        "--format=json",
    ]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
    )
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return done.stdout


def stored_run(folder: Path, slowdown: float, trial: int) -> None:
    path = folder / f"run-{slowdown}-{trial}.json"
    if not path.exists() or not load_report(path).complete:
        embbench(
            "run",
            "--backend=planted:Fbgemm",
            "--backend=planted:Torch",
            "-o",
            path,
            slowdown=slowdown,
        )


def ab_trial(folder: Path, trials: AbTrials, trial: int) -> None:
    outcome = trials.path(folder, trial) / "outcome.json"
    if outcome.exists():
        return
    python = folder / f"python-{trials.slowdown}"
    python.write_text(
        f'#!/bin/sh\nPLANTED_SLOWDOWN={trials.slowdown} exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    backend, phase = CASES[trial % len(CASES)]
    flags = [
        f"--backend={backend}",
        f"--phase={phase}",
        f"--tolerance={trials.tolerance}",
        "-o",
        outcome.parent,
    ]
    start = time.monotonic()
    (case,) = json.loads(embbench("ab", f"python:{sys.executable}", f"python:{python}", *flags))[
        "cases"
    ]
    outcome.write_text(json.dumps(case | {"seconds": time.monotonic() - start}))


def report_compare(folder: Path) -> None:
    runs = {
        slowdown: [load_report(path) for path in folder.glob(f"run-{slowdown}-*.json")]
        for slowdown in RUNS
    }
    for slowdown, heads in runs.items():
        pairs = permutations(heads, 2) if slowdown == 1 else product(runs[1.0], heads)
        judged = [compare(base, head).cases for base, head in pairs]
        if slowdown == 1:
            alarms = statistics.mean(
                any(case.verdict == "slower" for case in cases) for cases in judged
            )
            naive = statistics.mean(any(case.ratio > 1.05 for case in cases) for cases in judged)
            print(
                f"compare, identical, {len(judged)} pairs: false alarms {alarms:.1%} (ratio > "
                f"1.05: {naive:.0%})"
            )
        else:
            caught = [
                statistics.mean(case.verdict == "slower" for case in one)
                for one in zip(*judged, strict=True)
            ]
            each = ", ".join(f"{share:.0%}" for share in caught)
            print(
                f"compare, {slowdown}x, {len(judged)} pairs: caught "
                f"{statistics.mean(caught):.1%} (by case: {each})"
            )


def report_ab(folder: Path) -> None:
    for trials in AB:
        outcomes = [
            json.loads((trials.path(folder, n) / "outcome.json").read_text())
            for n in range(trials.count)
        ]
        verdicts, seconds = ([one[key] for one in outcomes] for key in ("verdict", "seconds"))
        counts = ", ".join(
            f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))
        )
        times = f"median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
        print(f"ab, {trials.slowdown}x at tolerance {trials.tolerance}: {counts}; {times}")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Interleaved, so that every kind of trial meets the same moods of the machine.
    for trial in range(max(RUNS.values())):
        for slowdown in (slowdown for slowdown, count in RUNS.items() if trial < count):
            stored_run(folder, slowdown, trial)
    report_compare(folder)
    for trial in range(max(trials.count for trials in AB)):
        for trials in (trials for trials in AB if trial < trials.count):
            ab_trial(folder, trials, trial)
    report_ab(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
