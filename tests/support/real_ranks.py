"""Workers of `dist` on four gloo ranks, without runners, for a model with every exchange."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed

from embbench.worker import exchanges
from embbench.worker.bench import Bench
from embbench.worker.messages import Membership
from embbench.worker.rank import StageTime
from embbench.worker.verify.tolerance import WrongResultError
from embbench.workload.model import Model, Table, calls_of, split
from embbench.workload.shared import shared
from tests.support.helpers import load_workloads, task

RANKS, STEPS = 4, 4
PADDED, SEQUENCE = {"layout": "padded"}, {"layout": "padded", "pooling": "none"}
EVEN, UNEVEN = [3, 3, 3, 3], [2, 0, 5, 1]
# Each table's module, settings, sharding, ranks in a group of two, and batch sizes.
TABLES = {
    "whole": ("a", {}, "table-wise", [1], UNEVEN),
    "weighted": ("a", {"weighted": True}, "table-wise", [1], EVEN),
    "ragged": ("a", PADDED, "table-wise", [1], UNEVEN),
    "beside": ("a", PADDED, "table-wise", [1], EVEN),
    "columns": ("a", PADDED, "column-wise", [1, 0], EVEN),
    "rows": ("a", {}, "row-wise", None, UNEVEN),
    "mean": ("a", {"pooling": "mean"}, "row-wise", None, EVEN),
    "fixed": ("b", PADDED | {"output_dtype": "bf16"}, "row-wise", None, EVEN),
    "copy": ("b", {}, "data-parallel", None, UNEVEN),
    "events": ("c", SEQUENCE, "row-wise", None, UNEVEN),
    "clicks": ("c", SEQUENCE, "row-wise", None, EVEN),
    "rare": ("d", {}, "table-wise", [0], EVEN),
}


def model_and_calls(replicas):
    """Its last table has bags in only the last step."""
    sizes = np.array([[table[-1] for table in TABLES.values()]] * STEPS)
    sizes[:-1, -1] = 0
    dims = [16 if name == "beside" else 8 for name in TABLES]
    fields = {"batch_sizes": sizes.tolist(), "dim": dims, "table_names": list(TABLES)}
    (whole,) = load_workloads((), fields | {"rows": 9, "bag_size": 3})
    tables = [Table(module, settings) for module, settings, *_ in TABLES.values()]
    model = Model(whole, tables, replicas)
    plan = [
        split(model.unsharded(number), sharding, ranks or range(model.replica_ranks))
        for number, (_, _, sharding, ranks, _) in enumerate(TABLES.values())
    ]
    return whole, calls_of(model, plan)


def reversing(collective):
    def wrong(first, *args, **kwargs):
        collective(first, *args, **kwargs)
        first.copy_(first.flip(0))

    return wrong


def rolling(method):
    return lambda *args: method(*args).roll(4)


FAULTS = {
    "all-to-all": (distributed, "all_to_all_single", reversing),
    "even reduce-scatter": (distributed, "reduce_scatter_tensor", reversing),
    "uneven reduce-scatter": (distributed, "reduce_scatter", reversing),
    "even all-gather": (distributed, "all_gather_into_tensor", reversing),
    "uneven all-gather": (distributed, "broadcast", reversing),
    "all-reduce": (distributed, "all_reduce", reversing),
    "packing": (exchanges._HeldOutput, "to_blocks", rolling),
    "unpacking": (exchanges._HeldOutput, "from_blocks", rolling),
}


def is_caught(bench, holder, name, spoil):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holder, name, spoil(getattr(holder, name)))
        try:
            bench._site.check_exchange()
        except WrongResultError:
            return True
    return False


def scripted_stages_us(bench):
    """Of a step in which every call of a kernel takes 100 us, and nothing else takes time."""

    def read(stage, call):
        results = call()
        return StageTime(100 * len(results) if stage == "lookup" else 0)

    bench._site.stopwatch._read = read
    return bench._time_batch(0, False)["step"].stages_us


def run_rank(rank, folder, replicas):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    whole, calls = model_and_calls(replicas)
    held = [shared(call.without_job()) for call in calls if call.part.owner == rank]
    (progress := Path(folder, f"progress{rank}")).write_bytes(bytes(8))
    member = Membership(rank, RANKS, held, "group", str(progress), Path(folder))
    bench = Bench(task("torch", whole, ["step"]), member)
    bench.verify(("step",), process=1)
    bench.sample()
    found = {
        "samples": len(bench.finish()["step"].samples_us),
        "calls": [call.table_names for call in held],
        "missed": [name for name, fault in FAULTS.items() if not is_caught(bench, *fault)],
        "stages_us": scripted_stages_us(bench),
        "progress": int(np.fromfile(progress, np.int64)[0]),
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    distributed.barrier()
    os._exit(0)
