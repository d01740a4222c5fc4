"""A real TorchRec model for the train pipelines. Everything in a batch tells its number."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

CPU = torch.device("cpu")
SAMPLES = 16


@dataclass
class Batch(torchrec.streamable.Pipelineable):
    features: torchrec.KeyedJaggedTensor

    def to(self, *_, **__):
        return self

    def record_stream(self, stream):
        pass


def batch(number):
    """Each feature has number + 1 distinct bags, and each bag holds the number as its one id."""
    names, bags = ["a", "b"], number + 1
    features = torchrec.KeyedJaggedTensor(
        names,
        torch.full((2 * bags,), number),
        lengths=torch.ones(2 * bags, dtype=torch.int64),
        stride_per_key_per_rank=[[bags], [bags]],
        inverse_indices=(names, (torch.arange(SAMPLES) % bags).repeat(2, 1)),
    )
    return Batch(features)


@torch.fx.wrap
def unchanged(features):
    return features


class Model(torch.nn.Module):
    """A pipeline leaves the `late` module to the model, as it cannot tell where its input is."""

    def __init__(self, names):
        super().__init__()
        self.names = names
        for name, feature in zip(names, "ab", strict=False):
            if name == "sequence":
                table = torchrec.EmbeddingConfig(50, 4, name, feature_names=[feature])
                self.add_module(name, torchrec.EmbeddingCollection([table], torch.device("meta")))
            else:
                table = torchrec.EmbeddingBagConfig(50, 4, name, feature_names=[feature])
                collection = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
                self.add_module(name, collection)
        self.top = torch.nn.Linear(4, 1)

    def forward(self, batch):
        loss = 0
        for name in self.names:
            features = unchanged(batch.features) if name == "late" else batch.features
            output = getattr(self, name)(features)
            loss += self.top((output["b"] if name == "sequence" else output).values()).sum()
        return loss, loss.detach()


def sharded_model(names, **options):
    torch.manual_seed(0)
    model, plans, ranks = Model(names), {}, dist.get_world_size()
    for number, name in enumerate(names):
        tables = getattr(model, name)
        apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.01})
        plans[name] = sharding_plan.construct_module_sharding_plan(
            tables, {name: sharding_plan.table_wise(number % ranks)}, None, ranks, ranks, "cpu"
        )
    sharded = DistributedModelParallel(model, device=CPU, plan=ShardingPlan(plans), **options)
    return sharded, torch.optim.SGD(model.top.parameters(), lr=0.001)
