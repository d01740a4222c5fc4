"""One rank of a real TorchRec model with VBE, trained under captures."""

from pathlib import Path

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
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


def sizes_at(step, rank):
    """Of the second job, whose history spikes on rank 1 in step 3."""
    return {"user": 2 + rank, "history": 20 if (step, rank) == (3, 1) else 4, "item": 10 + step}


def batch(sizes=DISTINCT):
    lengths = torch.tensor([BAG_SIZES[name] for name, bags in sizes.items() for _ in range(bags)])
    inverse = torch.stack([torch.arange(FULL_BATCH) % bags for bags in sizes.values()])
    return KeyedJaggedTensor(
        list(DISTINCT),
        torch.randint(500, (int(lengths.sum()),)),
        lengths=lengths,
        stride_per_key_per_rank=[[bags] for bags in sizes.values()],
        inverse_indices=(list(DISTINCT), inverse),
    )


def fixed_batch(times=1):
    lengths = times * torch.tensor(list(BAG_SIZES.values())).repeat_interleave(FULL_BATCH)
    ids = torch.randint(500, (int(lengths.sum()),))
    return KeyedJaggedTensor(list(BAG_SIZES), ids, lengths=lengths)


def batch_at(step, rank):
    torch.manual_seed(2 * step + rank)
    return batch(sizes_at(step, rank))


def sharded_model(**placed):
    model, sharder = Model(), EmbeddingBagCollectionSharder()
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})  # so, fused
    plan = construct_module_sharding_plan(
        model.sparse, placed, sharder, local_size=2, world_size=2, device_type="cpu"
    )
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )


def train(rank, folder):
    torch.set_num_threads(1)  # a fork does not have its parent's pool
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    columns = column_wise([0, 1])
    sharded = sharded_model(user_table=columns, history_table=columns, item_table=table_wise(1))
    with embbench.capture(sharded, f"{folder}/captures/prod.npz") as captured:
        for _ in range(2):
            sharded(batch()).backward()
    assert captured.files and not captured.problems, captured

    sharded = sharded_model(
        user_table=table_wise(0), history_table=row_wise(), item_table=column_wise([0, 0, 1, 1])
    )
    with embbench.capture(sharded, f"{folder}/mixed/", every=4) as captured:
        for step in range(6):
            sharded(batch(sizes_at(step, rank)))  # Gloo has no backward for uneven row shards
            with torch.no_grad():
                sharded(batch())
    assert not captured.problems, captured

    sharded = sharded_model(
        user_table=data_parallel(), history_table=columns, item_table=table_wise(1)
    )
    with embbench.capture(sharded, f"{folder}/fixed/") as captured:
        sharded(fixed_batch()).backward()
    assert not captured.problems, captured
    with embbench.capture(sharded, f"{folder}/spike/"):
        for step in range(3):
            sharded(fixed_batch(times=3 if (step, rank) == (1, 1) else 1)).backward()

    plans = {
        "tables": {"user_table": table_wise(0), "history_table": table_wise(0)},
        "columns": {"user_table": column_wise([1, 0]), "history_table": column_wise([1, 1, 0, 1])},
    }
    for name, placed in plans.items():
        sharded = sharded_model(**placed, item_table=table_wise(0))
        Path(folder, f"{name}-{rank}.txt").write_text(str(sharded.plan))
        with embbench.capture(sharded, f"{folder}/{name}/prod.npz"):
            for step in range(6):
                sharded(batch_at(step, rank)).backward()
        # The second capture replaces one in which rank 1 held nothing.
        with embbench.capture(sharded, f"{folder}/replanned/") as captured:
            sharded(batch()).backward()
        assert not captured.problems, captured
    dist.destroy_process_group()
