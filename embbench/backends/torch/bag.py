"""The lookup in plain PyTorch.

Tables of one dim share a tensor, so that all their features take a single embedding_bag call.
Backward sums each distinct row's gradient with a second embedding_bag, over the transposed lookups,
and never makes a dense gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from embbench.backends.protocol import Backend, Batch, Region
from embbench.backends.tables import TORCH_DTYPES, Tables, gather_rows
from embbench.backends.torch.sparse import (
    SparseOptimizer,
    clip,
    repeat,
    sum_by_row,
    weight_gradients,
)
from embbench.workload.batches import starts_of
from embbench.workload.byte_counts import Footprint
from embbench.workload.draws import Ints
from embbench.workload.layout import block_starts
from embbench.workload.spec import Workload

# Moving a block by itself costs the host microseconds, which only blocks of this many units repay.
_LONG_BLOCK = 10_000


@dataclass(frozen=True)
class Lookups:
    """One group's share of a batch."""

    rows: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None


class Group:
    """The tables of one dim, and the features that read them."""

    def __init__(self, workload: Workload, tables: Tables, device: torch.device, dim: int) -> None:
        members = [table for table in range(workload.tables) if workload.dim[table] == dim]
        starts = list(accumulate((workload.rows[table] for table in members), initial=0))
        self.dim = dim
        self.first_row = dict(zip(members, starts, strict=False))
        self.features = [
            feature
            for feature, table in enumerate(workload.feature_tables)
            if table in self.first_row
        ]
        self.weights = torch.empty(
            starts[-1], dim, dtype=TORCH_DTYPES[workload.weights_dtype], device=device
        )
        for table, start in self.first_row.items():
            tables.fill(table, self.weights[start : start + workload.rows[table]])
        self._shifts = [
            self.first_row[workload.feature_tables[feature]] for feature in self.features
        ]
        self._is_whole_batch = len(self.features) == workload.features

    def select(self, batch: Batch, bag_starts: list[int]) -> Lookups:
        starts = batch.offset_per_feature
        spans = [slice(starts[feature], starts[feature + 1]) for feature in self.features]
        rows = self._shifted(batch.indices, spans, self._shifts)
        if self._is_whole_batch:
            return Lookups(rows, batch.offsets, batch.per_sample_weights)
        # Each feature's offsets move to where its indices now start; the last one brings the
        # closing offset.
        new_starts = accumulate((span.stop - span.start for span in spans), initial=0)
        moves = [start - span.start for span, start in zip(spans, new_starts, strict=False)]
        bags = [slice(bag_starts[feature], bag_starts[feature + 1]) for feature in self.features]
        bags[-1] = slice(bags[-1].start, bags[-1].stop + 1)
        weights = batch.per_sample_weights
        return Lookups(
            rows,
            self._shifted(batch.offsets, bags, moves),
            None if weights is None else torch.cat([weights[span] for span in spans]),
        )

    @staticmethod
    def _shifted(values: torch.Tensor, spans: list[slice], shifts: list[int]) -> torch.Tensor:
        """The spans one after another, each plus its shift."""
        sizes = [span.stop - span.start for span in spans]
        if values.is_cpu:  # where a numpy call is cheaper than torch's operators
            source = values.numpy()
            shifted = np.empty(sum(sizes), source.dtype)
            for span, shift, (start, stop) in zip(
                spans, shifts, pairwise(accumulate(sizes, initial=0)), strict=True
            ):
                np.add(source[span], shift, out=shifted[start:stop])
            return torch.from_numpy(shifted)
        if sum(sizes) != len(values):
            values = torch.cat([values[span] for span in spans])
        return values + repeat(np.array(shifts), np.array(sizes), values.device).to(values.dtype)


class TorchBag(Backend):
    honours = ("bounds_check_mode", "weight_decay", "max_gradient")  # no mode adds a pass here
    narrow_sums: tuple[str, ...] = ("forward",)

    @classmethod
    def unsupported(cls, workload: Workload, device: torch.device, phase: str) -> str | None:
        if workload.index_dtype == "int32" and sum(workload.rows) > 2**31:
            return "int32 cannot address more than 2^31 rows in all; use --index-dtype int64"
        return None

    @classmethod
    def scratch_bytes(cls, workload: Workload, device: torch.device, trains: bool) -> int:
        """The optimizer's float32 copies of the rows that were looked up: the rows themselves,
        their gradients, and each moment. A GPU holds one more while it sums the gradients.
        """
        copies = {"adam": 4, "adagrad": 3}.get(workload.optimizer, 2) + (device.type != "cpu")
        table_elements = np.dot(workload.rows, np.array(workload.dim, dtype=float))
        elements = min(max(Footprint(workload).looked_up_elements), table_elements)
        return int(4 * copies * elements * trains)

    def __init__(self, workload: Workload, tables: Tables, device: torch.device) -> None:
        super().__init__(workload, tables, device)
        self._groups = {
            dim: Group(workload, tables, device, dim) for dim in dict.fromkeys(workload.dim)
        }
        self._dims = np.array(workload.feature_dims)
        self._order = np.array(
            [feature for group in self._groups.values() for feature in group.features]
        )
        self._unit = math.gcd(*self._groups)  # outputs are reordered in runs of this many elements
        is_ascending = bool((np.diff(self._order) > 0).all())
        self._in_order = workload.features == 1 or (workload.ranks == 1 and is_ascending)
        self._optimizers: list[SparseOptimizer] = []
        self._output_dtype = TORCH_DTYPES[workload.output_dtype]

    def forward(self, batch: Batch) -> torch.Tensor:
        matrix, lookups = self._split(batch)
        if self.workload.pooling == "none":  # without pooling all tables have one dim
            weights = self._groups[self._unit].weights
            return gather_rows(weights, lookups[0].rows).to(self._output_dtype)
        pooled = [
            self._pool(group, part)
            for group, part in zip(self._groups.values(), lookups, strict=True)
        ]
        del lookups  # here and below, so that the next copy can take the memory
        if self.workload.layout == "padded":
            return self._side_by_side(pooled, int(matrix[0, 0])).to(self._output_dtype)
        grouped = (
            pooled[0].view(-1)
            if len(pooled) == 1
            else torch.cat([part.view(-1) for part in pooled])
        )
        del pooled
        return self._reorder(grouped, matrix, to_rank_major=True).to(self._output_dtype)

    def _split(self, batch: Batch) -> tuple[Ints, list[Lookups]]:
        matrix = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
        bag_starts = starts_of(matrix.sum(axis=1)).tolist()
        return matrix, [group.select(batch, bag_starts) for group in self._groups.values()]

    def _pool(self, group: Group, part: Lookups) -> torch.Tensor:
        mode, weights = self.workload.pooling, None
        if part.weights is not None:  # embedding_bag takes weights only for a sum
            mode, weights = "sum", part.weights.to(group.weights.dtype)
        pooled = embedding_bag(
            part.rows,
            group.weights,
            part.offsets,
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return pooled if mode == self.workload.pooling else _over_lengths(pooled, part.offsets)

    def _side_by_side(self, pooled: list[torch.Tensor], bags: int) -> torch.Tensor:
        blocks = [block for part in pooled for block in part.split(bags)]
        return torch.cat([blocks[position] for position in np.argsort(self._order).tolist()], dim=1)

    def _reorder(self, flat: torch.Tensor, matrix: Ints, *, to_rank_major: bool) -> torch.Tensor:
        """Move blocks between the groups' order (group, feature, rank) and the output's (rank,
        feature).
        """
        if self._in_order:
            return flat
        sizes = matrix * (self._dims // self._unit)[:, None]
        grouped = np.empty_like(sizes)
        grouped[self._order] = starts_of(sizes[self._order].ravel())[:-1].reshape(sizes.shape)
        # Where each block lies now, and its size, in the order in which the blocks are wanted.
        if to_rank_major:
            starts, sizes = grouped.T.ravel(), sizes.T.ravel()
        else:
            starts = block_starts(matrix, self._dims // self._unit)[self._order].ravel()
            sizes = sizes[self._order].ravel()
        units = flat.view(-1, self._unit)
        if len(units) >= _LONG_BLOCK * len(sizes):
            blocks = zip(starts.tolist(), sizes.tolist(), strict=True)
            return torch.cat([units[start : start + size] for start, size in blocks]).view(-1)
        sources = repeat(starts - starts_of(sizes)[:-1], sizes, self.device)
        sources += torch.arange(len(sources), device=self.device)
        return gather_rows(units, sources).view(-1)

    def start_training(self) -> None:
        self._optimizers = [
            SparseOptimizer(self.workload, group.weights) for group in self._groups.values()
        ]

    def backward(self, batch: Batch, output: torch.Tensor, gradient: torch.Tensor) -> None:
        matrix, lookups = self._split(batch)
        gradients = self._by_group(clip(self.workload, gradient).float(), matrix, lookups)
        if self.workload.weight_gradients:  # of the rows as they are before the step
            self._weight_gradients = self._differentiate_weights(batch, lookups, gradients)
        for dim, part, per_bag, optimizer in zip(
            self._groups, lookups, gradients, self._optimizers, strict=True
        ):
            rows, per_row = self._row_gradients(part, per_bag.view(-1, dim))
            optimizer.step(rows, per_row)
            del rows, per_row  # before the next group's are made

    def _differentiate_weights(
        self, batch: Batch, lookups: list[Lookups], gradients: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        by_group = []
        for group, part, per_bag in zip(self._groups.values(), lookups, gradients, strict=True):
            per_bag = per_bag.view(-1, group.dim)
            if self.workload.pooling == "mean":
                per_bag = _over_lengths(per_bag, part.offsets)
            by_group.append(weight_gradients(group.weights, part.rows, part.offsets, per_bag))
        return self._in_input_order(batch, by_group)

    def _in_input_order(self, batch: Batch, by_group: list[torch.Tensor]) -> torch.Tensor:
        """Each tensor has a value for each of a group's lookups."""
        starts = batch.offset_per_feature
        by_feature: dict[int, torch.Tensor] = {}
        for group, of_group in zip(self._groups.values(), by_group, strict=True):
            sizes = [starts[feature + 1] - starts[feature] for feature in group.features]
            by_feature.update(zip(group.features, of_group.split_with_sizes(sizes), strict=True))
        return torch.cat([by_feature[feature] for feature in sorted(by_feature)])

    def read_weight_gradients(self) -> torch.Tensor:
        return self._weight_gradients

    def _by_group(
        self, gradient: torch.Tensor, matrix: Ints, lookups: list[Lookups]
    ) -> Sequence[torch.Tensor]:
        if self.workload.pooling == "none":
            return [gradient]
        if self.workload.layout == "padded":
            blocks = gradient.split(self._dims.tolist(), dim=1)
            return [
                torch.cat([blocks[feature] for feature in group.features])
                for group in self._groups.values()
            ]
        sizes = [
            (len(part.offsets) - 1) * dim for dim, part in zip(self._groups, lookups, strict=True)
        ]
        return self._reorder(gradient, matrix, to_rank_major=False).split_with_sizes(sizes)

    def _row_gradients(
        self, part: Lookups, per_bag: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.workload.pooling == "mean":
            per_bag = _over_lengths(per_bag, part.offsets)
        offsets = None if self.workload.pooling == "none" else part.offsets
        table_rows = self._groups[per_bag.shape[1]].weights.shape[0]
        return sum_by_row(part.rows, per_bag, table_rows, offsets, part.weights)

    def read_rows(self, table: int, rows: torch.Tensor) -> torch.Tensor:
        group = self._groups[self.workload.dim[table]]
        return group.weights.index_select(0, rows + group.first_row[table])

    def regions(self) -> list[Region]:
        return [
            (self, "_split", "metadata"),
            (self, "_reorder", "layout"),
            (self, "_side_by_side", "layout"),
            (self, "_by_group", "layout"),
            (self, "_row_gradients", "lookup"),
            (self, "_differentiate_weights", "lookup"),
            *((optimizer, "step", "optimizer") for optimizer in self._optimizers),
        ]


def _over_lengths(per_bag: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return per_bag.float() / offsets.diff().clamp(min=1).unsqueeze(1)
