"""Measures how often the gates raise a false alarm, and how often they catch a planted slowdown.

    .venv/bin/python scripts/calibrate.py FOLDER [MINUTES [PATTERN]]

The real kernels run on the preset `small`, in a repository with a commit for each slowdown. Every
third trial has a memory-hungry neighbour, and some runs a crowded machine.
All trials take about an hour. They are kept in FOLDER, so a calibration that is interrupted or
out of MINUTES goes on where it stopped.
PATTERN keeps to the trials whose files it matches, such as "crowd-*".
"""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any

import embbench

BACKENDS = ["planted:Fbgemm", "planted:Torch"]
CASES = [f"small/{backend}/{phase}" for backend in BACKENDS for phase in ("forward", "backward")]
# A second commit without a slowdown gives --confirm two commits to tell apart.
COMMITS = {"base": 1.0, "same": 1.0, "1.03": 1.03, "1.1": 1.1, "1.25": 1.25, "1.5": 1.5}
RUNS = {"base": 10, "same": 10, "1.1": 4, "1.25": 5, "1.5": 6}
THREE_PHASES = ["forward", "backward", "step"]
SUITES = {
    Path("suite-of-10-by-3.json"): (THREE_PHASES, 1.3),
    Path("suite-of-30-by-1.json"): (["forward"], 1.3),
    Path("suite-unchanged-10-by-3.json"): (THREE_PHASES, 1.0),
    Path("suite-unchanged-30-by-1.json"): (["forward"], 1.0),
}
CROWD_RUNS = 8  # each on the idle machine and on the crowded one
NEIGHBOUR = "import numpy\nblock = numpy.ones(2**26)\nwhile True: block += 1"


@dataclass(frozen=True)
class Trials:
    gate: str  # "ab" or "confirm"
    head: str
    tolerance: float
    count: int

    def path(self, trial: int) -> Path:
        return Path(f"{self.gate}-{self.head}-{self.tolerance:g}-{trial}.json")


TRIALS = [
    Trials("ab", "same", 5, 40),
    Trials("ab", "1.1", 5, 20),
    Trials("confirm", "same", 5, 40),
    Trials("confirm", "1.1", 5, 20),
    Trials("ab", "1.03", 1, 10),
]


def git(*arguments: str) -> None:
    identity = ["-c", "user.name=calibration", "-c", "user.email=calibration@example.invalid"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def make_repository() -> None:
    git("init")
    shutil.copy(Path(__file__).with_name("planted.py"), ".")
    for name, factor in COMMITS.items():
        Path("slowdown.py").write_text(f"FACTOR = {factor}  # {name}\n")
        git("add", "planted.py", "slowdown.py")
        git("commit", "-m", name)
        git("tag", name)


@contextmanager
def beside_a_neighbour(is_there: bool) -> Iterator[None]:
    if not is_there:
        yield
        return
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as neighbour:
        os.sched_setaffinity(neighbour.pid, {min(os.sched_getaffinity(0))})
        try:
            yield
        finally:
            neighbour.kill()


@contextmanager
def crowded(busy_processes: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(busy_processes):
            # In one session, Linux would give them all a single share of the cores.
            busy = subprocess.Popen(
                [sys.executable, "-c", "while True: pass"], start_new_session=True
            )
            stack.enter_context(busy)
            stack.callback(busy.kill)
        yield


def crowd_run(path: Path, busy_processes: int) -> None:
    with crowded(busy_processes):
        embbench.run("small", device="cpu").save(path)


def run_path(commit: str, trial: int) -> Path:
    return Path(f"run-{commit}-{trial}.json")


def has_a_neighbour(commit: str, trial: int) -> bool:
    return (trial + list(RUNS).index(commit)) % 3 == 2


def stored_run(commit: str, trial: int) -> None:
    git("checkout", commit)
    with beside_a_neighbour(has_a_neighbour(commit, trial)):
        embbench.run("small", backend=BACKENDS, device="cpu").save(run_path(commit, trial))


def paired_trial(trials: Trials, trial: int) -> None:
    keywords: dict[str, Any] = {
        "case": [CASES[trial % len(CASES)]],
        "tolerance": [trials.tolerance],
    }
    start = time.monotonic()
    with beside_a_neighbour(trial % 3 == 2):
        if trials.gate == "ab":
            sides = ("git:base", f"git:{trials.head}")
            comparison = embbench.ab(*sides, "small", backend=BACKENDS, device="cpu", **keywords)
        else:
            runs = [run_path(commit, trial % RUNS[commit]) for commit in ("base", trials.head)]
            comparison = embbench.compare(*runs, confirm=True, **keywords)
    outcome = {"verdict": comparison.cases[0].verdict, "seconds": time.monotonic() - start}
    outcome["passed"] = comparison.passed
    trials.path(trial).write_text(json.dumps(outcome))


def suite_trial(output: Path, phases: list[str], slowdown: float) -> None:
    """Thirty cases, with one workload's forward, and so its step, slowed."""
    sides = ("env:PLANTED_SLOWDOWN=1", f"env:PLANTED_SLOWDOWN={slowdown}")
    start = time.monotonic()
    os.environ["PLANTED_IN"] = "small[seed=0]"
    with chdir(Path(__file__).parent):
        suite: dict[str, Any] = {"sweep": {"seed": list(range(30 // len(phases)))}, "phase": phases}
        comparison = embbench.ab(*sides, "small", backend="planted:Torch", device="cpu", **suite)
    del os.environ["PLANTED_IN"]
    verdicts = Counter(case.verdict for case in comparison.cases)
    output.write_text(
        json.dumps(
            {"passed": comparison.passed, "verdicts": verdicts, "seconds": time.monotonic() - start}
        )
    )


def work() -> Iterator[tuple[Path, Callable[[], None]]]:
    """Interleaved, so that every kind of trial meets the same moods of the machine."""
    for trial in range(max(RUNS.values())):
        for commit, count in RUNS.items():
            if trial < count:
                yield run_path(commit, trial), partial(stored_run, commit, trial)
    for trial in range(CROWD_RUNS):
        for name, busy_processes in (("idle", 0), ("busy", 2 * len(os.sched_getaffinity(0)))):
            path = Path(f"crowd-{name}-{trial}.json")
            yield path, partial(crowd_run, path, busy_processes)
    for path, (phases, slowdown) in SUITES.items():
        yield path, partial(suite_trial, path, phases, slowdown)
    turns = [
        (trial / planned.count, trial, planned)
        for planned in TRIALS
        for trial in range(planned.count)
    ]
    for _, trial, trials in sorted(turns, key=lambda turn: turn[0]):
        yield trials.path(trial), partial(paired_trial, trials, trial)


def report_compare() -> None:
    runs = {
        name: [embbench.load_report(path) for path in filter(Path.exists, paths)]
        for name, count in RUNS.items()
        if (paths := [run_path(name, trial) for trial in range(count)])
    }
    disturbed = [
        run
        for name in ("base", "same")
        for trial, run in enumerate(runs[name])
        if has_a_neighbour(name, trial)
    ]
    unslowed = runs.pop("base") + runs.pop("same")
    print_exit_codes("identical", permutations(unslowed, 2))
    for name, heads in runs.items():
        print_exit_codes(f"{name}x", product(unslowed, heads))
    print_exit_codes("1.5x, base beside a neighbour", product(disturbed, runs["1.5"]))


def print_exit_codes(name: str, pairs: Iterable[tuple[embbench.Report, ...]]) -> None:
    codes = Counter(embbench.compare(base, head).gate.exit_code for base, head in pairs)
    print(f"compare, {name}: {codes.total()} pairs, by exit code {dict(sorted(codes.items()))}")


def report_crowd() -> None:
    idle, busy = (
        [embbench.load_report(path) for path in Path().glob(f"crowd-{name}-*")]
        for name in ("idle", "busy")
    )
    judged = [embbench.compare(base, head) for base, head in product(idle, busy)]
    if not judged:
        return
    by_case = zip(*(comparison.cases for comparison in judged), strict=True)
    ratios = [statistics.median(case.ratio or 1 for case in cases) for cases in by_case]
    print(f"crowded over idle: {min(ratios):.2f}x to {max(ratios):.2f}x, by each case's median")
    print_exit_codes("head crowded", product(idle, busy))
    print_exit_codes("base crowded", product(busy, idle))
    print_exit_codes("both crowded", permutations(busy, 2))


def report_pairs() -> None:
    for trials in TRIALS:
        paths = filter(Path.exists, map(trials.path, range(trials.count)))
        if outcomes := [json.loads(path.read_text()) for path in paths]:
            verdicts = dict(Counter(outcome["verdict"] for outcome in outcomes))
            seconds = [outcome["seconds"] for outcome in outcomes]
            times = f"median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
            passes = sum(outcome["passed"] for outcome in outcomes)
            name = f"{trials.gate}, {trials.head}, tolerance {trials.tolerance}%"
            print(f"{name}: {passes} passed; {verdicts}; {times}")
    for path in filter(Path.exists, SUITES):
        print(f"ab, {path.stem}: {path.read_text()}")


def main(folder: Path, minutes: float, pattern: str) -> None:
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # the commits' files change within a second
    sys.path.remove(str(Path(__file__).resolve().parent))  # workers take planted.py from FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    if not Path(".git").exists():
        make_repository()
    end = time.monotonic() + 60 * minutes
    for path, make in work():
        if path.match(pattern) and not path.exists() and time.monotonic() < end:
            make()
    report_compare()
    report_crowd()
    report_pairs()


if __name__ == "__main__":
    main(
        Path(sys.argv[1]),
        float(sys.argv[2]) if sys.argv[2:] else math.inf,
        sys.argv[3] if sys.argv[3:] else "*",
    )
