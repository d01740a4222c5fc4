"""Times TorchRec's default plan against `embbench.planner`'s, on two real CPU ranks.

    .venv/bin/python scripts/speed.py planner
    .venv/bin/python scripts/speed_planner.py [MODEL...]

Each model is captured under the default plan, explained and planned again. The three plans then
train on the same batches, in turns. It needs two idle cores. On a busy machine, read the CPU times.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from planner_models import MODELS, Model
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

import embbench
from embbench.analysis.stats.estimates import paired

RANKS = 2
BATCHES = 6
ROUNDS = 9  # each builds the three sharded models anew, and gives one ratio
WARM_UP_STEPS = 2
PLANS = ("default", "informed", "measured")


def planner(folder: Path, names: Sequence[str] = ()) -> None:
    if unknown := set(names) - set(MODELS):
        sys.exit(f"there is no model {unknown.pop()}; choose among {', '.join(MODELS)}")
    print(
        "planner: CPU figures, from two ranks over gloo. They say nothing about a GPU. Ratios are "
        "to the default plan,\nwith 95% intervals. `informed` is the default planner given the "
        "true pooling factors and batch sizes.",
        flush=True,
    )
    arguments = (folder, list(names or MODELS))
    torch.multiprocessing.start_processes(as_a_rank, arguments, RANKS, start_method="fork")  # type: ignore[attr-defined]


def as_a_rank(rank: int, folder: Path, names: list[str]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    for name in names:
        compare_plans(name, MODELS[name], folder / name)
    dist.destroy_process_group()


def compare_plans(name: str, model: Model, folder: Path) -> None:
    batches = [model.batch(step, dist.get_rank()) for step in range(BATCHES)]
    topology, size = Topology(RANKS, "cpu"), model.batch_size
    default = planned(model, EmbeddingShardingPlanner(topology, size, constraints=model.allowed()))
    informed = planned(model, EmbeddingShardingPlanner(topology, size, constraints=model.facts()))
    report = explained(sharded(model, default), batches, folder)
    ours = embbench.planner(report, topology, batch_size=size, constraints=model.allowed())
    plans = [default, informed, planned(model, ours)]
    seconds = torch.tensor([one_round(model, plans, batches, first) for first in range(ROUNDS)])
    of_ranks = [torch.empty_like(seconds) for _ in range(RANKS)]
    dist.all_gather(of_ranks, seconds)
    if dist.get_rank() == 0:
        print_figures(f"{name} ({model.description})", report, torch.stack(of_ranks).numpy())
        for label, plan in zip(PLANS[1:], plans[1:], strict=True):
            if str(plan) == str(default):
                print(f"  {label} is the same plan as the default, so its ratio shows the noise")


def planned(model: Model, planner: Any) -> Any:
    return planner.collective_plan(model.module(), [EmbeddingBagCollectionSharder()])


def sharded(model: Model, plan: Any) -> Any:
    sharders = [EmbeddingBagCollectionSharder()]
    cpu = torch.device("cpu")
    return DistributedModelParallel(model.module(), device=cpu, plan=plan, sharders=sharders)


def explained(module: Any, batches: list[Any], folder: Path) -> embbench.Report:
    with embbench.capture(module, f"{folder}/"):
        for batch in batches:
            module(batch).backward()
    dist.barrier()
    report = f"{folder}.json"
    if dist.get_rank() == 0:
        command = [sys.executable, "-m", "embbench", "explain", str(folder), "-o", report]
        flags = ["--backend=fbgemm", "--device=cpu", "--phase=backward", "--phase=step"]
        done = subprocess.run([*command, *flags, "--processes=3"], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
    dist.barrier()
    return embbench.load_report(report)


def one_round(
    model: Model, plans: list[Any], batches: list[Any], first: int
) -> list[list[list[float]]]:
    """For each plan and batch: a step's seconds on the wall, and this rank's on its core."""
    # The model that is built first gets other memory than the last, so that too goes in turns.
    order = np.roll(range(len(plans)), first)
    modules = {number: sharded(model, plans[number]) for number in order}
    for module in modules.values():
        for batch in batches[:WARM_UP_STEPS]:
            module(batch).backward()
    seconds: list[list[list[float]]] = [[] for _ in plans]
    for turn, batch in enumerate(batches):
        for number in np.roll(order, turn):
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            modules[number](batch).backward()
            seconds[number].append([time.perf_counter() - wall, time.process_time() - cpu])
    return seconds


def print_figures(title: str, report: embbench.Report, seconds: np.ndarray) -> None:
    """`seconds` are by rank, round, plan, batch and clock. A step ends with its last rank."""
    assert report.explanation
    error = max(model.error for model in report.explanation.cost_models)
    print(f"{title}; the cost model's error is {error:.1%}")
    slowest = seconds.max(axis=0)
    for number, plan in enumerate(PLANS):
        figures = []
        for clock, label in enumerate(("step", "busiest rank's CPU time")):
            default, own = slowest[:, 0, :, clock], slowest[:, number, :, clock]
            ratio = paired(default.tolist(), own.tolist(), error_rate=0.05)
            figures.append(
                f"{label} {ratio.ratio:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"
                if number
                else f"{label} {np.median(own) * 1000:.0f} ms"
            )
        by_rank = np.median(seconds[:, :, number, :, 1], axis=(1, 2))
        balance = f"{by_rank.max() / by_rank.mean():.2f}x the ranks' mean"
        print(f"  {plan:9}{figures[0]:29}{figures[1]:48}{balance}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        planner(Path(scratch), sys.argv[1:])
