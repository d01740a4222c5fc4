"""Measures embbench's own speed and memory, beside the installed FBGEMM's benchmark functions.

    .venv/bin/python scripts/speed.py [SECTION...]

Takes about eight minutes. Run nothing else meanwhile. Programs take turns, and each figure is a
median.
"""

import compileall
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from fbgemm_gpu.tbe.utils import generate_requests
from fbgemm_vbe import BAG, BATCH_SIZES, DIM, ROWS, ZIPF
from speed_functions import function_overhead
from speed_params import params

import embbench
from embbench.backends.fbgemm.training import FbgemmTraining, build_module
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.launch.fork_server import worker_environment
from embbench.report.settings import Settings
from embbench.worker.bench import Bench
from embbench.worker.clocks.cpu import CpuClock
from embbench.worker.messages import Job
from embbench.worker.phases import PHASES
from embbench.workload.batches import draw_batches
from embbench.workload.build import build, parse_fields
from embbench.workload.footprint import footprint

FIELDS = {
    "batch_sizes": ",".join(map(str, BATCH_SIZES)),
    "rows": ROWS,
    "dim": DIM,
    "bag_size": BAG,
    "zipf": ZIPF,
}
WORK = build(parse_fields(FIELDS))
FIRST_RELEASE = "67fa51b"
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


def turnaround(folder: Path) -> None:
    ours = partial(
        execute,
        *EMBBENCH,
        "run",
        "--backend=fbgemm",
        "--device=cpu",
        *flags(FIELDS),
        "-o",
        folder / "r.json",
    )
    mine, theirs = in_turns(
        9, ours, partial(execute, sys.executable, Path(__file__).with_name("fbgemm_vbe.py"))
    )
    print(f"turnaround: embbench {mine:.1f} s, FBGEMM {theirs:.1f} s, ratio {mine / theirs:.2f}")
    print(f"--help: {in_turns(11, partial(execute, *EMBBENCH, '--help'))[0]:.2f} s")


def big_run(folder: Path) -> None:
    """Ten million lookups a batch, beside the first release, which checks far less."""
    root = Path(__file__).parents[1]
    execute("git", "-C", root, "archive", FIRST_RELEASE, "-o", folder / "old.tar")
    shutil.unpack_archive(folder / "old.tar", folder / "old")
    compileall.compile_dir(folder / "old", quiet=1)
    shape = flags({"features": 1, "batch_size": 100_000, "bag_size": 100, "dim": 8})
    phases = ["--phase=forward", "--phase=backward"]
    command = [*EMBBENCH, "run", *shape, *phases, "--backend=torch", "-o", str(folder / "r.json")]
    run_in = partial(subprocess.run, command, check=True, capture_output=True)
    new, old = in_turns(1, partial(run_in, cwd=root), partial(run_in, cwd=folder / "old"))
    print(f"big run: {new:.1f} s, {FIRST_RELEASE} {old:.1f} s, ratio {new / old:.2f}")


def zipf(_: Path) -> None:
    bags = 50_000
    workload = build(parse_fields(FIELDS | {"batch_sizes": bags, "batches": 1}))
    mine, *theirs = in_turns(
        5,
        partial(draw_batches, workload),
        partial(generate_requests, 1, bags, 1, BAG, ROWS, alpha=ZIPF, use_cpu=True),
        partial(
            torch.ops.fbgemm.tbe_generate_indices_from_distribution,
            torch.tensor([]),
            1.0,
            ZIPF,
            ROWS,
            bags * BAG,
        ),
    )
    rates = ", ".join(f"{bags * BAG / seconds / 1e6:.1f}" for seconds in (mine, *theirs))
    print(
        f"Zipf M indices/s (embbench, FBGEMM's two): {rates}; {min(theirs) / mine:.1f}x the faster"
    )


def torch_forward(_: Path) -> None:
    tables, batch = Tables(WORK, CPU), to_device(WORK, draw_batches(WORK)[0], CPU)
    ours, theirs = (
        partial(backend(WORK, tables, CPU).forward, batch) for backend in (TorchBag, FbgemmTraining)
    )
    weights = torch.cat([tables.tensor(table) for table in range(WORK.tables)])
    rows = batch.indices + (torch.arange(WORK.tables) * ROWS).repeat_interleave(
        torch.tensor(BATCH_SIZES) * BAG
    )
    bare = partial(
        torch.nn.functional.embedding_bag,
        rows,
        weights,
        batch.offsets,
        mode="sum",
        include_last_offset=True,
    )
    (mine, floor), (beside, stock) = in_turns(500, ours, bare), in_turns(30, ours, theirs)
    print(
        f"torch forward: {mine * 1e3:.2f} ms, {mine / floor:.2f}x a bare call, "
        f"{stock / beside:.1f}x FBGEMM's speed"
    )


def timer(_: Path) -> None:
    def wait() -> None:
        end = time.perf_counter() + 0.002
        while time.perf_counter() < end:
            pass

    clock = CpuClock(cold=False)
    read, empty = (
        statistics.median(clock.time(call).elapsed_us for _ in range(300)) for call in (wait, int)
    )
    print(f"timer: a 2,000 us wait reads {read:.1f} us, and an empty call {empty:.2f} us")


def capture(folder: Path) -> None:
    """A call whose sizes are recorded and whose ids are not."""
    shapes: dict[str, tuple[int, dict[str, object]]] = {
        "a fixed batch": (10_000, {"batch_sizes": "32,32", "layout": "padded"}),
        "a 2 x 2 matrix": (10_000, {"batch_sizes": "16,16;16,16"}),
        "a 100 x 128 matrix": (20, {"features": 100, "ranks": 128, "batch_size": 1}),
    }
    for name, (repeats, shape) in shapes.items():
        workload = build(parse_fields({"rows": 1000, "dim": 16} | shape))
        host = draw_batches(workload)[0]
        batch, module = to_device(workload, host, CPU), build_module(workload, CPU)
        matrix = host.matrix.tolist() if workload.layout == "vbe" else None
        plain = module.forward
        with embbench.capture(module, folder / "c.npz", every=10**9):
            calls = (
                partial(
                    forward, batch.indices, batch.offsets, batch_size_per_feature_per_rank=matrix
                )
                for forward in (plain, module.forward)
            )
            bare, tapped = in_turns(repeats, *calls)
        print(
            f"capture: recording the sizes of {name} adds {(tapped - bare) * 1e6:.1f} us, "
            f"{tapped / bare - 1:.1%} of a {bare * 1e6:.0f} us call"
        )


def resident_mb(key: str) -> float:
    return (
        int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


def as_a_worker(fields: str, seconds: str) -> None:
    """Prints the seconds up to the end of verification, the peak above the imports, and the growth
    while sampling.
    """
    workload, imports, start = (
        build(parse_fields(json.loads(fields))),
        resident_mb("VmRSS"),
        time.perf_counter(),
    )
    settings = Settings("cpu", cache="warm", time_s=float(seconds))
    # Never reset, so that this peak includes verification.
    CpuClock.reset_peak_memory = lambda self: None  # type: ignore[method-assign]
    bench = Bench(
        Job(workload, "", f"{FbgemmTraining.__module__}:FbgemmTraining", tuple(PHASES), settings)
    )
    for phase in ("forward", "step"):
        bench.verify((phase,), 0)
    took, before = time.perf_counter() - start, resident_mb("VmRSS")
    bench.sample()
    print(json.dumps([took, resident_mb("VmHWM") - imports, resident_mb("VmRSS") - before]))


def worker_costs(fields: Mapping[str, object], seconds: float = 0) -> list[float]:
    printed = execute(sys.executable, __file__, "--as-a-worker", json.dumps(fields), seconds)
    return list(json.loads(printed))


def memory(folder: Path) -> None:
    need, (_, peak, growth) = footprint(WORK), worker_costs(FIELDS, seconds=20)
    held = (need.table_bytes + need.state_bytes + need.batch_bytes) / 1e6
    print(
        f"peak memory: {peak:.0f} MB, {peak / held:.2f}x what is held; {growth:+.1f} MB in 25 "
        "s of sampling"
    )


def scaling(folder: Path) -> None:
    base = {"features": 10, "ranks": 4, "batch_size": 64, "rows": 20_000, "dim": 32, "zipf": 1.1}
    took, peak, _ = worker_costs(base)
    for name in ("features", "ranks", "batch_size", "rows"):
        more_took, more_peak, _ = worker_costs(base | {name: 10 * base[name]})
        print(f"10x {name}: time {more_took / took:.1f}x, memory {more_peak / peak:.1f}x")
    tiny = [
        "run",
        "--features=2",
        "--rows=100",
        "--backend=torch",
        "--phase=forward",
        "--phase=backward",
        "--processes=2",
        "--time=0",
        "--device=cpu",
    ]
    for count in (10, 100):
        sweep = f"--sweep=seed={','.join(map(str, range(count // 2)))}"
        print(f"{count} cases: {timed_with_peak(*tiny, sweep, '-o', folder / f'{count}.json')}")
    report = json.loads((folder / "10.json").read_text())
    for count in (100, 1000):
        (history := folder / f"history-{count}").mkdir()
        for number in range(count):
            report["environment"]["git"] = {
                "commit": f"{number:040x}",
                "dirty": False,
                "depth": number,
            }
            (history / f"{number}.json").write_text(json.dumps(report))
        print(f"history of {count} reports of 10 cases: {timed_with_peak('history', history)}")


def timed_with_peak(*arguments: object) -> str:
    report_peak = (
        "import re; print(re.findall(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[0])"
    )
    script = (
        "import sys; from embbench.cli.main import invoke; assert invoke(sys.argv[1:]) == 0; "
        f"{report_peak}"
    )
    start = time.perf_counter()
    peak_kb = int(execute(sys.executable, "-c", script, *arguments).split()[-1])
    return f"{time.perf_counter() - start:.1f} s, {peak_kb / 1000:.0f} MB"


SECTIONS = {
    measure.__name__: measure
    for measure in (
        turnaround,
        big_run,
        zipf,
        torch_forward,
        timer,
        capture,
        memory,
        scaling,
        params,
        function_overhead,
    )
}


def main(names: list[str]) -> None:
    # As pip does. Under PYTHONDONTWRITEBYTECODE, only embbench would be compiled on every start.
    compileall.compile_dir(Path(embbench.__file__).parent, quiet=1)
    for name in names or SECTIONS:
        # These start both programs as a user would. The rest stand in for workers, with their
        # allocator.
        environment = (
            os.environ
            if name in ("turnaround", "big_run", "params")
            else worker_environment(threads=1)
        )
        subprocess.run([sys.executable, __file__, "--section", name], env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-a-worker"]:
        as_a_worker(*sys.argv[2:])
    elif sys.argv[1:2] == ["--section"]:
        with tempfile.TemporaryDirectory() as scratch:
            SECTIONS[sys.argv[2]](Path(scratch))
    else:
        main(sys.argv[1:])
