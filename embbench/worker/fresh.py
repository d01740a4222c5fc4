"""A new input for every timed call, so that a kernel gains nothing by remembering earlier ones.

The new input must be the same work as the batch that it is made from. So each feature keeps its
bag lengths and its lookups, and only their order changes:

- Bags are shuffled whole. In training each bag takes its gradient along, so every row gets the
  gradient that it would in the original order, and the reference need not follow the shuffle.
- Drawn ids are independent of each other, so without training they are also dealt out to the bags
  anew. Then not even a single bag repeats. Real bags stay whole, since their contents matter.
- A handful of bags has too few orders. One lookup, the salt, then reads another row in each call.

A call's number decides its input, which is how both sides of a comparison get the same ones.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from embbench.backends.protocol import Batch
from embbench.worker.repeats import repeated
from embbench.workload.batches import HostBatch
from embbench.workload.draws import Ints
from embbench.workload.footprint import GPU_PIECE_ELEMENTS
from embbench.workload.spec import Workload

# With this many orders, a repeat among 10,000 calls has a chance of 1 in 20,000.
_LOG_ENOUGH_ORDERS = math.log(2**40)
_BAGS_TO_COUNT_ORDERS = 64
# A CPU shuffles within blocks that fit its cache, which is many times faster for a large feature.
_CPU_BLOCK = 2**15


@dataclass(frozen=True)
class FreshBatch:
    batch: Batch
    # For each bag, the bag of the original that it is. Without pooling, the same for each lookup.
    origins: torch.Tensor


@dataclass(frozen=True)
class _Run:
    """Consecutive features that are shuffled at once. Runs bound the memory that this takes."""

    bags: slice
    lookups: slice
    bag_groups: list[int]  # each feature's real bags, and then its padding
    lookup_groups: list[int]


class Shuffler:
    """Makes fresh inputs from one batch, on its device."""

    def __init__(
        self, workload: Workload, host: HostBatch, batch: Batch, real_bags: Ints, *, trains: bool
    ) -> None:
        """`host` and `batch` are laid out, and `real_bags` counts each feature's before padding."""
        self._workload = workload
        self._host = host
        self._batch = batch
        self._deals_lookups = not trains and workload.trace is None
        self._runs = _runs(host, real_bags)
        self._generator = torch.Generator(batch.indices.device)
        self.salted_features = _features_to_salt(workload, host, real_bags, trains)

    def salts(self, call: int) -> list[int]:
        """The row that each salted feature's first lookup reads in this call."""
        rows, tables = self._workload.rows, self._workload.feature_tables
        counts = [rows[tables[feature]] for feature in self.salted_features]
        return [(count // 2 + call) % count for count in counts]

    def salted(self, salts: list[int]) -> Batch:
        """The batch in its own order, with these salts."""
        if not salts:
            return self._batch
        indices = self._batch.indices.clone()
        indices[self._host.index_starts[self.salted_features].tolist()] = indices.new_tensor(salts)
        return replace(self._batch, indices=indices)

    def draw(self, call: int) -> FreshBatch:
        self._generator.manual_seed(call % 2**32)  # a CPU's generator reads no more bits
        old = self.salted(self.salts(call))
        weights = old.per_sample_weights
        new = Batch(
            torch.empty_like(old.indices),
            torch.zeros_like(old.offsets),
            None if weights is None else torch.empty_like(weights),
            self._host.matrix.tolist(),
            self._host.index_starts.tolist(),
        )
        origins = [self._fill(run, old, new) for run in self._runs]
        return FreshBatch(new, torch.cat(origins))

    def _fill(self, run: _Run, old: Batch, new: Batch) -> torch.Tensor:
        """Write one run's part of the new batch, and return its origins."""
        bags = self._shuffled(run.bag_groups).add_(run.bags.start)
        old_ends = old.offsets[1:].index_select(0, bags).long()
        lengths = old_ends - old.offsets.index_select(0, bags)
        new_ends = lengths.cumsum(0)
        new.offsets[1:][run.bags] = new_ends + run.lookups.start
        if self._deals_lookups:
            lookups = self._shuffled(run.lookup_groups).add_(run.lookups.start)
        else:
            count = run.lookups.stop - run.lookups.start
            lookups = repeated(old_ends - new_ends, lengths, count)
            lookups += torch.arange(count, device=lookups.device)
        new.indices[run.lookups] = old.indices.index_select(0, lookups)
        if new.per_sample_weights is not None and old.per_sample_weights is not None:
            weights = old.per_sample_weights.detach()
            new.per_sample_weights[run.lookups] = weights.index_select(0, lookups)
        return lookups if self._workload.pooling == "none" else bags

    def _shuffled(self, groups: list[int]) -> torch.Tensor:
        """A permutation in which each group of consecutive places is shuffled within itself."""
        generator, device = self._generator, self._batch.indices.device
        total = sum(groups)
        if device.type != "cpu":  # one sort costs a GPU less than a launch for each group
            sizes = torch.tensor(groups, device=device)
            keys = torch.rand(total, generator=generator, dtype=torch.float64, device=device)
            return keys.add_(repeated(sizes.cumsum(0) - sizes, sizes, total)).argsort()
        places = torch.arange(total)
        for group in places.split(groups):
            whole = len(group) // _CPU_BLOCK * _CPU_BLOCK
            for blocks in (group[:whole].view(-1, _CPU_BLOCK), group[None, whole:]):
                if blocks.numel():
                    order = torch.randperm(blocks.shape[1], generator=generator)
                    torch.add(blocks[:, :1].clone(), order, out=blocks)
        return places


def _runs(host: HostBatch, real_bags: Ints) -> list[_Run]:
    bag_starts, index_starts = host.bag_starts, host.index_starts
    pieces = (bag_starts + index_starts)[:-1] // GPU_PIECE_ELEMENTS
    firsts = np.unique(pieces, return_index=True)[1].tolist()
    groups = np.stack([real_bags, np.diff(bag_starts) - real_bags], axis=1)
    return [
        _Run(
            slice(int(bag_starts[first]), int(bag_starts[end])),
            slice(int(index_starts[first]), int(index_starts[end])),
            [size for size in groups[first:end].ravel().tolist() if size] or [0],
            np.diff(index_starts[first : end + 1]).tolist(),
        )
        for first, end in pairwise([*firsts, len(real_bags)])
    ]


def _features_to_salt(
    workload: Workload, host: HostBatch, real_bags: Ints, trains: bool
) -> list[int]:
    """A forward pass could remember each feature's output, so each must be new. Training changes
    the rows, and it is enough that the batch as a whole is new.
    """
    small, all_orders = [], 0.0
    for feature in np.flatnonzero(np.diff(host.index_starts)).tolist():
        orders = _log_orders(host, feature, int(real_bags[feature]))
        all_orders += orders
        if trains and all_orders >= _LOG_ENOUGH_ORDERS:
            return []
        if orders < _LOG_ENOUGH_ORDERS:
            small.append(feature)
    if trains and small:
        return [max(small, key=lambda feature: workload.rows[workload.feature_tables[feature]])]
    return small


def _log_orders(host: HostBatch, feature: int, bags: int) -> float:
    """At least how many orders a feature's bags have, going by their first ids."""
    offsets = host.offsets_of(feature)[: min(bags, _BAGS_TO_COUNT_ORDERS) + 1]
    first_ids = host.indices[offsets[:-1][np.diff(offsets) > 0]].tolist()
    alike = [len(offsets) - 1 - len(first_ids), *Counter(first_ids).values()]
    return math.lgamma(len(offsets)) - sum(math.lgamma(count + 1) for count in alike)
