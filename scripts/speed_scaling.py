"""The sections of speed.py that measure memory, and how time and memory grow with the work."""

import json
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from speed_common import FIELDS, WORK, execute

from embbench.backends.fbgemm.training import FbgemmTraining
from embbench.report.settings import Settings
from embbench.worker.bench import Bench
from embbench.worker.clocks.cpu import CpuClock
from embbench.worker.messages import Task
from embbench.worker.phases import PHASES
from embbench.workload.build import build, parse_fields
from embbench.workload.byte_counts import Footprint, optimizer_bytes, table_bytes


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
        Task(workload, "", f"{FbgemmTraining.__module__}:FbgemmTraining", tuple(PHASES), settings)
    )
    for phase in ("forward", "step"):
        bench.verify((phase,), 0)
    took, before = time.perf_counter() - start, resident_mb("VmRSS")
    bench.sample()
    print(json.dumps([took, resident_mb("VmHWM") - imports, resident_mb("VmRSS") - before]))


def worker_costs(fields: Mapping[str, object], seconds: float = 0) -> list[float]:
    printed = execute(sys.executable, __file__, json.dumps(fields), seconds)
    return list(json.loads(printed))


def memory(folder: Path) -> None:
    _, peak, growth = worker_costs(FIELDS, seconds=20)
    held = (table_bytes(WORK) + optimizer_bytes(WORK) + Footprint(WORK).drawn_bytes) / 1e6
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


if __name__ == "__main__":
    as_a_worker(*sys.argv[1:])
