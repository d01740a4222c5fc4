"""One rank of a real TorchRec model with VBE, trained for two steps under a capture."""

import sys

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import embbench

FULL_BATCH = 24
DISTINCT = {"user": 3, "history": 4, "item": 24}
BAG_SIZES = {"user": 1, "history": 30, "item": 2}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(500, 16, f"{name}_table", feature_names=[name]) for name in DISTINCT
        ]
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))

    def forward(self, features):
        return self.sparse(features).values().sum()


def batch():
    lengths = torch.tensor(
        [BAG_SIZES[name] for name, bags in DISTINCT.items() for _ in range(bags)]
    )
    inverse = torch.stack([torch.arange(FULL_BATCH) % bags for bags in DISTINCT.values()])
    return KeyedJaggedTensor(
        list(DISTINCT),
        torch.randint(500, (int(lengths.sum()),)),
        lengths=lengths,
        stride_per_key_per_rank=[[bags] for bags in DISTINCT.values()],
        inverse_indices=(list(DISTINCT), inverse),
    )


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    model, sharder = Model(), EmbeddingBagCollectionSharder()
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})  # so, fused
    placed = {
        "user_table": column_wise([0, 1]),
        "history_table": column_wise([0, 1]),
        "item_table": table_wise(1),
    }
    plan = construct_module_sharding_plan(
        model.sparse, placed, sharder, local_size=2, world_size=2, device_type="cpu"
    )
    sharded = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    with embbench.capture(sharded, f"{folder}/captures/prod.npz") as captured:
        for _ in range(2):
            sharded(batch()).backward()
    assert captured.files and not captured.problems, captured
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
