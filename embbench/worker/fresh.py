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
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from embbench.backends.protocol import Batch
from embbench.worker.kernel import Inputs, LoadedBackend
from embbench.workload.batches import HostBatch
from embbench.workload.byte_counts import GPU_PIECE_ELEMENTS
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload

# With this many orders, a repeat among 10,000 calls has a chance of 1 in 20,000.
_LOG_ENOUGH_ORDERS = math.log(2**40)
_BAGS_TO_COUNT_ORDERS = 64
# A CPU shuffles within blocks that fit its cache, which is many times faster for a large feature.
_CPU_BLOCK, _CPU_RUN = 2**15, 2**19


class Shuffler:
    """Makes fresh inputs from one batch, on its device."""

    def __init__(self, kernel: LoadedBackend, number: int, *, trains: bool) -> None:
        self._original, real_bags = kernel.inputs[number], kernel.real_bags[number]
        self._workload = workload = kernel.workload
        self._host = host = self._original.host
        self._deals_lookups = not trains and workload.trace is None
        is_on_cpu = kernel.device.type == "cpu"
        self._runs = _runs(host, real_bags, _CPU_RUN if is_on_cpu else GPU_PIECE_ELEMENTS)
        self._generator = torch.Generator(kernel.device)
        salted = _features_to_salt(workload, host, real_bags, trains)
        self._salted_tables = [workload.feature_tables[feature] for feature in salted]
        self.salted_lookups: list[int] = host.index_starts[salted].tolist()

    def salts(self, call: int) -> list[tuple[int, int]]:
        """The table and the row that each salted lookup reads in this call."""
        rows = self._workload.rows
        return [(table, (rows[table] // 2 + call) % rows[table]) for table in self._salted_tables]

    def salted(self, rows: Sequence[int]) -> Inputs:
        """The batch in its original order, with these rows as its salts."""
        if not rows:
            return self._original
        indices = self._original.batch.indices.clone()
        indices[self.salted_lookups] = indices.new_tensor(rows)
        return replace(self._original, batch=replace(self._original.batch, indices=indices))

    def draw(self, call: int) -> tuple[Inputs, torch.Tensor]:
        """The fresh input, and its origins: for each bag, the bag of the original that it is."""
        self._generator.manual_seed(call % 2**32)  # a CPU's generator reads no more bits
        old = self.salted([row for _, row in self.salts(call)]).batch
        weights = old.per_sample_weights
        new = Batch(
            torch.empty_like(old.indices),
            torch.zeros_like(old.offsets),
            None if weights is None else torch.empty_like(weights),
            self._host.matrix.tolist(),
            self._host.index_starts.tolist(),
        )
        origins = [self._fill(run, old, new) for run in self._runs]
        return replace(self._original, batch=new), torch.cat(origins)

    def _fill(self, bag_bounds: Ints, old: Batch, new: Batch) -> torch.Tensor:
        """Writes one run's part of the new batch, and returns its origins."""
        first, end = bag_bounds[[0, -1]]
        index_bounds = self._host.offsets[bag_bounds]
        span = slice(*index_bounds[[0, -1]])
        bags = self._shuffled(np.diff(bag_bounds)).add_(first)
        old_ends = old.offsets[1:].index_select(0, bags).long()
        lengths = old_ends - old.offsets.index_select(0, bags)
        new_ends = lengths.cumsum(0)
        new.offsets[1:][first:end] = new_ends + span.start
        if self._deals_lookups:
            lookups = self._shuffled(np.diff(index_bounds)).add_(span.start)
        else:
            lookups = (old_ends - new_ends).repeat_interleave(lengths)
            lookups += torch.arange(len(lookups), device=lookups.device)
        torch.index_select(old.indices, 0, lookups, out=new.indices[span])
        if new.per_sample_weights is not None and old.per_sample_weights is not None:
            new.per_sample_weights[span] = old.per_sample_weights.detach().index_select(0, lookups)
        return lookups if self._workload.pooling == "none" else bags

    def _shuffled(self, sizes: Ints) -> torch.Tensor:
        """A permutation in which each group of consecutive places, of these sizes, is
        shuffled within itself.
        """
        generator, device = self._generator, self._original.device
        groups = sizes[sizes > 0].tolist() or [0]
        places = torch.arange(sum(groups), device=device)
        if device.type != "cpu":  # one sort costs a GPU less than a launch for each group
            ends = places.new_tensor(groups).cumsum(0)
            keys = torch.rand(len(places), generator=generator, dtype=torch.float64, device=device)
            return keys.add_(torch.searchsorted(ends, places, right=True)).argsort()
        for group in places.split(groups):
            whole = len(group) // _CPU_BLOCK * _CPU_BLOCK
            for blocks in (group[:whole].view(-1, _CPU_BLOCK), group[None, whole:]):
                if blocks.numel():
                    order = torch.randperm(blocks.shape[1], generator=generator)
                    torch.add(blocks[:, :1].clone(), order, out=blocks)
        return places


def shufflers_of(kernel: LoadedBackend, *, trains: bool) -> list[Shuffler]:
    return [Shuffler(kernel, number, trains=trains) for number in range(len(kernel.inputs))]


def _runs(host: HostBatch, real_bags: Ints, size: int) -> list[Ints]:
    """Bags are shuffled within groups: a feature's real bags, and its padding. A large feature is
    cut into several. A run is consecutive groups of about `size` bags and lookups, which are
    shuffled at once. That bounds the memory. Each run is given as the bounds of its groups.
    """
    starts = host.bag_starts[:-1]
    bounds = [host.bag_starts, starts + real_bags]
    for feature in np.flatnonzero(np.diff(host.bag_starts + host.index_starts) > size):
        bags = np.arange(_BAGS_TO_COUNT_ORDERS, real_bags[feature]) + starts[feature]
        bounds.append(bags[1:][np.diff((bags + host.offsets[bags]) // size) > 0])
    groups = np.unique(np.concatenate(bounds))
    firsts = np.unique((groups + host.offsets[groups])[:-1] // size, return_index=True)[1]
    return [groups[first : last + 1] for first, last in pairwise([*firsts, len(groups) - 1])]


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
