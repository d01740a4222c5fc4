"""A real TorchRec model on two hosts of two ranks, captured under several plans.

It runs only up to the lookups, since gloo lacks some of the exchanges after them.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    grid_shard,
    row_wise,
    table_row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import embbench

RANKS, STEPS, SAMPLES = 4, 2, 6
ROWS = {"user": 101, "history": 3, "average": 50, "country": 9, "hour": 24}
ROWS |= {"scored": 40, "events": 77}
MODULES = {
    "deduplicated": ["user", "history"],
    "context": ["average", "country", "hour"],
    "weighted": ["scored"],
    "sequences": ["events"],
}
PLANS = {
    "tables": {name: table_wise(rank % RANKS) for rank, name in enumerate(ROWS)},
    "rows": {name: row_wise() for name in ROWS},
    "mixed": {
        "user": grid_shard([1, 0]),
        "history": column_wise([3, 0]),
        "average": table_row_wise(1),
        "country": data_parallel(),
        "hour": table_wise(2),
        "scored": column_wise([1, 1]),
        "events": data_parallel(),
    },
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        meta = torch.device("meta")
        for module, names in MODULES.items():
            if module == "sequences":
                configs = [EmbeddingConfig(ROWS[n], 8, n, feature_names=[n]) for n in names]
                self.add_module(module, EmbeddingCollection(configs, meta))
                continue
            configs = [
                EmbeddingBagConfig(
                    ROWS[name],
                    256 if name == "user" else 16,  # a grid's shards have 128 columns
                    name,
                    feature_names=[name],
                    pooling=PoolingType.MEAN if name == "average" else PoolingType.SUM,
                )
                for name in names
            ]
            self.add_module(module, EmbeddingBagCollection(configs, module == "weighted", meta))

    def forward(self, batches):
        for name, batch in batches.items():
            module = getattr(self, name)
            context = module.create_context()
            module.compute(context, module.input_dist(context, batch).wait().wait())


def batches_at(step, rank):
    torch.manual_seed(RANKS * step + rank)
    batches = {}
    for module, names in MODULES.items():
        has_vbe = module == "deduplicated"
        sizes = [1 + (n + rank + step) % SAMPLES if has_vbe else SAMPLES for n in range(len(names))]
        lengths = [torch.randint(1, 5, (size,)) for size in sizes]
        ids = torch.cat(
            [
                torch.randint(ROWS[n], (int(bags.sum()),))
                for n, bags in zip(names, lengths, strict=True)
            ]
        )
        inverse = torch.stack([torch.arange(SAMPLES) % size for size in sizes])
        batches[module] = KeyedJaggedTensor(
            names,
            ids,
            weights=torch.rand(len(ids)) if module == "weighted" else None,
            lengths=torch.cat(lengths),
            stride_per_key_per_rank=[[size] for size in sizes] if has_vbe else None,
            inverse_indices=(names, inverse) if has_vbe else None,
        )
    return batches


def capture_every_plan(rank, folder):
    torch.set_num_threads(1)
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(rank % 2), GROUP_RANK=str(rank // 2))
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    for name, placed in PLANS.items():
        model = Model()
        apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), {"lr": 0.1})
        plan = {
            module: construct_module_sharding_plan(
                getattr(model, module),
                {table: placed[table] for table in tables},
                local_size=2,
                world_size=RANKS,
                device_type="cpu",
            )
            for module, tables in MODULES.items()
        }
        sharded = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan(plan), init_data_parallel=False
        )
        if rank == 0:
            Path(folder, f"{name}.txt").write_text(str(sharded.plan))
        with embbench.capture(sharded, f"{folder}/{name}/") as captured:
            for step in range(STEPS):
                sharded(batches_at(step, rank))
        assert not captured.problems, captured
    dist.barrier()
    os._exit(0)  # TorchRec's groups within and across the hosts do not shut down cleanly
