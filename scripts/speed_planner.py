"""Times TorchRec's default plan against `embbench.planner`'s, on two real CPU ranks.

    .venv/bin/python scripts/speed.py planner
    .venv/bin/python scripts/speed_planner.py [MODEL...]

Each model is captured under the default plan, and then explained and planned ten times. The default
and the distinct plans train on the same batches, in turns. It needs two idle cores.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from planner_models import MODELS, Model
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

import embbench
from embbench.analysis.estimates import paired

RANKS = 2
BATCHES = 6
RUNS = 10  # of explain
ROUNDS = 9  # each builds the sharded models anew, and gives one ratio
WARM_UP_STEPS = 2


class BagSharder(EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """TorchRec runs row-wise shards on a CPU, but offers them only on a GPU."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [*super().sharding_types(compute_device_type), "row_wise"]


SHARDERS = [BagSharder(), EmbeddingCollectionSharder()]


def planner(folder: Path, names: Sequence[str] = ()) -> None:
    if unknown := set(names) - set(MODELS):
        sys.exit(f"there is no model {unknown.pop()}; choose among {', '.join(MODELS)}")
    print(
        "planner: CPU figures, from two ranks over gloo. They say nothing about a GPU. Ratios are "
        "to the default plan, with 95% intervals.",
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
    topology = Topology(RANKS, "cpu")
    keywords: dict[str, Any] = {"batch_size": model.batch_size, "constraints": model.allowed()}
    default = planned(model, EmbeddingShardingPlanner(topology, **keywords))
    module = sharded(model, default)
    with embbench.capture(module, f"{folder}/"):
        for batch in batches:
            module(batch).backward()
    reports = [explained(folder, run) for run in range(RUNS)]
    ours = [planned(model, embbench.planner(report, topology, **keywords)) for report in reports]
    plans = {placement(plan): plan for plan in (default, *ours)}
    rounds = [one_round(model, list(plans.values()), batches, first) for first in range(ROUNDS)]
    seconds = torch.tensor(rounds)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)  # a step ends with its last rank
    if dist.get_rank() == 0:
        print(f"{name} ({model.description})")
        by_plan = dict(zip(plans, seconds.numpy().swapaxes(0, 1), strict=True))
        print_figures(by_plan, Counter(map(placement, ours)), reports)


def planned(model: Model, planner: Any) -> Any:
    return planner.collective_plan(model.module(), SHARDERS)


def placement(plan: Any) -> str:
    """Each table's ranks, or d for data-parallel and r for row-wise. Of a plan and its mirror
    image, which do the same work, it gives the same one.
    """
    letters = {"data_parallel": "d", "row_wise": "r"}
    tables = [table for module in plan.plan.values() for table in module.values()]
    return min(
        " ".join(
            letters.get(table.sharding_type) or "".join(sorted(order[rank] for rank in table.ranks))
            for table in tables
        )
        for order in ("01", "10")
    )


def sharded(model: Model, plan: Any) -> Any:
    cpu = torch.device("cpu")
    return DistributedModelParallel(model.module(), device=cpu, plan=plan, sharders=SHARDERS)


def explained(folder: Path, run: int) -> embbench.Report:
    report = f"{folder}-{run}.json"
    dist.barrier()
    if dist.get_rank() == 0:
        command = [sys.executable, "-m", "embbench", "explain", str(folder), "-o", report]
        flags = ["--backend=fbgemm", "--device=cpu", "--phase=step", "--processes=3"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
    dist.barrier()
    return embbench.load_report(report)


def one_round(model: Model, plans: list[Any], batches: list[Any], first: int) -> list[list[float]]:
    """A step's seconds, for each plan and batch."""
    # The model that is built first gets other memory than the last, so that too goes in turns.
    order = np.roll(range(len(plans)), first)
    modules = {number: sharded(model, plans[number]) for number in order}
    for module in modules.values():
        for batch in batches[:WARM_UP_STEPS]:
            module(batch).backward()
    seconds: list[list[float]] = [[] for _ in plans]
    for turn, batch in enumerate(batches):
        for number in np.roll(order, turn):
            dist.barrier()
            start = time.perf_counter()
            modules[number](batch).backward()
            seconds[number].append(time.perf_counter() - start)
    return seconds


def print_figures(
    seconds: dict[str, np.ndarray], runs: Counter[str], reports: list[embbench.Report]
) -> None:
    """`seconds` are by plan, with the default first, and then by round and batch."""
    default, default_s = next(iter(seconds.items()))
    print(f"  default  {np.median(default_s) * 1000:5.0f} ms                 {default}")
    ratios = []
    for plan, count in runs.most_common():
        step = paired(default_s.tolist(), seconds[plan].tolist(), error_rate=0.05)
        print(f"  {count:2} runs  {step.ratio:.2f}x ({step.low:.2f} to {step.high:.2f})  {plan}")
        ratios.append(step.ratio)
    explanations = [report.explanation for report in reports if report.explanation]
    errors = [max(model.error for model in each.cost_models) for each in explanations]
    print(
        f"  the worst takes {max(ratios) / min(ratios):.2f}x as long as the best; "
        f"the cost model's error is {min(errors):.1%} to {max(errors):.1%}",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        planner(Path(scratch), sys.argv[1:])
