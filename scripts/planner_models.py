"""Six TorchRec models of different shapes, for speed_planner.py.

Shapes that are not taken from a published model are drawn from wide ranges, with seed 0. The
last model is made by hand, to show a default plan that is far from balanced.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.planner import ParameterConstraints
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from embbench.workload.presets import PRESETS

MOST_ROWS = 100_000  # three copies of a model must fit beside each other


@dataclass(frozen=True)
class Table:
    rows: int
    dim: int
    bag_size: float
    distinct_share: float = 1.0  # of a batch's samples; below 1, the model uses VBE


class Sparse(torch.nn.Module):
    def __init__(self, tables: list[Any]) -> None:
        super().__init__()
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))

    def forward(self, features: Any) -> Any:
        return self.sparse(features).values().sum()


@dataclass(frozen=True)
class Model:
    description: str
    batch_size: int  # of a rank
    tables: list[Table]

    @property
    def names(self) -> list[str]:
        return [f"table{number}" for number in range(len(self.tables))]

    @property
    def uses_vbe(self) -> bool:
        return any(table.distinct_share < 1 for table in self.tables)

    def module(self) -> torch.nn.Module:
        configs = [
            EmbeddingBagConfig(table.rows, table.dim, name, feature_names=[name])
            for name, table in zip(self.names, self.tables, strict=True)
        ]
        module = Sparse(configs)
        apply_optimizer_in_backward(RowWiseAdagrad, module.parameters(), {"lr": 0.01})
        return module

    def allowed(self) -> dict[str, Any]:
        """What every planner is told: a data-parallel table cannot take VBE on a CPU."""
        types = ["table_wise", "column_wise"] if self.uses_vbe else None
        return {name: ParameterConstraints(sharding_types=types) for name in self.names}

    def facts(self) -> dict[str, Any]:
        constraints = self.allowed()
        for own, table in zip(constraints.values(), self.tables, strict=True):
            own.pooling_factors = [table.bag_size]
            own.batch_sizes = [max(1, round(self.batch_size * table.distinct_share))]
        return constraints

    def batch(self, step: int, rank: int) -> Any:
        rng = np.random.default_rng([step, rank])
        bags = [self._bags(table, rng) for table in self.tables]
        lengths, ids = [], []
        for table, count in zip(self.tables, bags, strict=True):
            lengths.append(1 + rng.poisson(table.bag_size - 1, count))
            # A row's chance falls as 1 / its number, which is Zipf's law with exponent 1.
            ids.append((table.rows ** rng.random(lengths[-1].sum())).astype(np.int64) - 1)
        vbe = {}
        if self.uses_vbe:
            inverse = torch.stack([torch.arange(self.batch_size) % count for count in bags])
            strides = [[count] for count in bags]
            vbe = {"stride_per_key_per_rank": strides, "inverse_indices": (self.names, inverse)}
        values, sizes = (torch.from_numpy(np.concatenate(parts)) for parts in (ids, lengths))
        return KeyedJaggedTensor(self.names, values, lengths=sizes, **vbe)

    def _bags(self, table: Table, rng: np.random.Generator) -> int:
        if table.distinct_share == 1:
            return self.batch_size
        return max(1, int(rng.binomial(self.batch_size, table.distinct_share)))


def _drawn(
    count: int, dims: list[int], bag_sizes: tuple[float, float], shares: tuple[float, float]
) -> list[Table]:
    """Rows, bag sizes and shares are uniform in their logarithms."""
    rng = np.random.default_rng(0)

    def between(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    return [
        Table(
            round(between(1000, MOST_ROWS)),
            int(rng.choice(dims)),
            between(*bag_sizes),
            between(*shares),
        )
        for _ in range(count)
    ]


_DLRM = PRESETS["mlperf-dlrm-v2"].fields
MODELS = {
    "even": Model("16 equal tables, one batch size", 1024, [Table(50_000, 32, 16)] * 16),
    "dlrm": Model(
        "MLPerf DLRM-DCNv2's 26 tables and bag sizes, at dim 32 and with fewer rows",
        1024,
        [
            Table(min(rows, MOST_ROWS), 32, bag_size)
            for rows, bag_size in zip(_DLRM["rows"], _DLRM["bag_size"], strict=True)
        ],
    ),
    "mixed": Model(
        "12 tables of dim 16 to 256, with 1 to 200 ids a bag",
        512,
        _drawn(12, [16, 32, 64, 128, 256], (1, 200), (1, 1)),
    ),
    "user-item": Model(
        "VBE: 11 user tables with long bags that repeat, and 3 item tables",
        1024,
        _drawn(11, [32, 64], (10, 100), (1 / 64, 1 / 8)) + _drawn(3, [32, 64], (1, 4), (1, 1)),
    ),
    "many": Model(
        "VBE: 60 tables whose batch sizes differ a hundredfold",
        256,
        _drawn(60, [16, 32, 64], (1, 30), (0.01, 1)),
    ),
    # The default planner sees eight equal tables and deals them out in turn.
    "histories": Model(
        "8 equal tables, with 100 ids a bag in the first and third, and one in the rest",
        1024,
        [Table(50_000, 64, bag_size) for bag_size in (100, 1, 100, 1, 1, 1, 1, 1)],
    ),
}
