"""The sections of speed.py that time one call: a draw, a kernel, the timer or a capture."""

import statistics
import time
from functools import partial
from pathlib import Path

import torch
from fbgemm_gpu.tbe.utils import generate_requests
from fbgemm_vbe import BAG, BATCH_SIZES, ROWS, ZIPF
from speed_common import CPU, FIELDS, WORK, in_turns

import embbench
from embbench.backends.fbgemm.training import FbgemmTraining, build_module
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.torch.bag import TorchBag
from embbench.worker.clocks.cpu import CpuClock
from embbench.workload.build import build, parse_fields
from embbench.workload.inputs import timed_batches


def zipf(_: Path) -> None:
    bags = 50_000
    workload = build(parse_fields(FIELDS | {"batch_sizes": bags, "batches": 1}))
    mine, *theirs = in_turns(
        5,
        partial(timed_batches, workload),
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
    tables, batch = Tables(WORK, CPU), to_device(WORK, timed_batches(WORK)[0], CPU)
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
        host = timed_batches(workload)[0]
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
