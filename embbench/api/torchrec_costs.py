"""Puts measured costs in place of TorchRec's estimates of compute, and balances plans by them."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)

from embbench.analysis.cost_model import cost_us
from embbench.errors import UserError
from embbench.lists import grouped
from embbench.report.records import CostModel, Explanation, TableTime, TableWork
from embbench.sources.planner.statistics import KERNEL_ENDINGS
from embbench.workload.draws import Floats, Ints

_ONLY_IF_FORCED_MS = 1e6

_LEAST_GAIN = 1e-9  # as a share of the sum of squares, so that rounding cannot undo a swap


def measured_planner(
    explanation: Explanation, backend: str, topology: Any, keywords: dict[str, Any]
) -> Any:
    if keywords.get("enumerator") is not None:
        raise UserError("embbench.planner makes the enumerator, since that carries the costs")
    constraints = keywords.get("constraints")
    batch_size = keywords.get("batch_size") or BATCH_SIZE
    costs = MeasuredCosts(explanation, backend, topology, constraints)
    estimators = [costs, EmbeddingStorageEstimator(topology, constraints)]
    keywords["enumerator"] = EmbeddingEnumerator(topology, batch_size, constraints, estimators)
    keywords["performance_model"] = keywords.get("performance_model") or costs
    if not keywords.get("partitioner"):
        keywords["partitioner"] = partitioner = BalancingPartitioner()
        keywords["callbacks"] = [partitioner.refine, *(keywords.get("callbacks") or ())]
    return EmbeddingShardingPlanner(topology, **keywords)


class MeasuredCosts:
    """A `ShardEstimator` and a `PerfModel`. Communication keeps TorchRec's estimates."""

    def __init__(
        self, explanation: Explanation, backend: str, topology: Any, constraints: Any
    ) -> None:
        self._explanation = explanation
        self._is_on_cpu = topology.compute_device == "cpu"
        self._torchrecs = cache(partial(EmbeddingPerfEstimator, topology, constraints))
        self._call_ms: dict[str, float] = {}  # a call's fixed cost, by module
        measured = (table for table in explanation.tables if table.backend == backend)
        self._tables = grouped(measured, lambda table: table.table)

    def estimate(self, sharding_options: list[Any], *args: Any, **keywords: Any) -> None:
        """The other arguments describe the sharders, in a way that differs by release."""
        modules: dict[int, str] = {}  # by the identity of the report's table
        for option in sharding_options:
            table = self._table_of(option)
            # A table that the report lacks must not borrow the cost of its namesake elsewhere.
            if table is None or modules.setdefault(id(table), option.path) != option.path:
                raise UserError(
                    f"the report has no cost for table {option.name} of {option.path!r} as a "
                    "whole. Run `embbench explain` on a capture of every rank of this model, "
                    "without --owner or --plan"
                )
            model = self._explanation.model_of(table)
            assert model and table.work
            fixed_us = model.forward_us["call"] + (model.backward_us or {}).get("call", 0)
            self._call_ms[option.path] = fixed_us / 1000
            is_quantised = option.compute_kernel.startswith("quant")
            if model.backward_us is None and not is_quantised:
                raise UserError(
                    f"the report has no backward cost for table {table.table}; run `embbench "
                    "explain` on training steps, and without --phase forward"
                )
            kernel = ("quant" if is_quantised else "fused") + KERNEL_ENDINGS[model.placement]
            measured = option if option.compute_kernel == kernel else deepcopy(option)
            measured.compute_kernel = kernel
            self._torchrecs(is_quantised).estimate([option, measured], *args, **keywords)
            for shard, as_measured in zip(option.shards, measured.shards, strict=True):
                # A kernel that was not measured, as for UVM, is slower by TorchRec's own factor.
                factor = (shard.perf.fwd_compute or 1) / (as_measured.perf.fwd_compute or 1)
                forward_ms, backward_ms = self._costs_ms(option, shard, table.work, model)
                shard.perf.fwd_compute = forward_ms * factor
                shard.perf.bwd_compute = 0.0 if is_quantised else backward_ms * factor

    def rate(self, plan: list[Any]) -> float:
        """The busiest rank's time. It makes a call for each module and kind of sharding, and
        TorchRec's own rating would take a further kind to be free.
        """
        busy_ms: dict[int, float] = defaultdict(float)
        calls = set()
        for option in plan:
            for shard in option.shards:
                busy_ms[shard.rank] += shard.perf.total
                calls.add((shard.rank, option.path, option.sharding_type))
        for rank, path, _ in calls:
            busy_ms[rank] += self._call_ms[path]
        return max(busy_ms.values())

    def _costs_ms(
        self, option: Any, shard: Any, whole: TableWork, model: CostModel
    ) -> tuple[float, float]:
        rows, columns = shard.size
        is_copy = option.sharding_type == "data_parallel"
        if is_copy and self._is_on_cpu and model.layout == "vbe":
            return _ONLY_IF_FORCED_MS, 0  # the dense module has no VBE on a CPU
        # A copy serves one rank's bags. A block of rows gets every bag, with its share of the ids.
        share = 1 / len(option.shards) if is_copy else rows / option.tensor.shape[0]
        work = TableWork(
            whole.features,
            whole.bags * (share if is_copy else 1),
            whole.lookups * share,
            whole.distinct_rows * share,
        )
        # A copy's gradient is dense, so its optimizer steps every row.
        stepped = replace(work, lookups=work.lookups + rows, distinct_rows=rows)
        forward_us = cost_us(model.forward_us, work, columns)
        backward_us = cost_us(model.backward_us or {}, stepped if is_copy else work, columns)
        return forward_us / 1000, backward_us / 1000

    def _table_of(self, option: Any) -> TableTime | None:
        namesakes = self._tables.get(option.name, [])
        if len(namesakes) > 1:
            namesakes = [each for each in namesakes if _is_same_module(each.module, option.path)]
        return namesakes[0] if len(namesakes) == 1 and not namesakes[0].is_partial else None


def _is_same_module(stored: str, path: str) -> bool:
    """A capture keeps only the end of a module's path, and may have been of a wrapped model."""
    return f".{path}".endswith(f".{stored}") or f".{stored}".endswith(f".{path}")


class BalancingPartitioner(GreedyPerfPartitioner):  # type: ignore[misc]
    """It places the costliest tables first, and not the largest. Then `refine` balances the best
    plan's forward pass and its backward pass, each by itself.

    Ranks wait for each other after both, so a step takes the slowest forward plus the slowest
    backward. TorchRec balances only their sum. It may then put the tables with many bags, whose
    forward is costly, on one rank, and those with long bags, whose backward is, on another.
    """

    def __init__(self) -> None:
        super().__init__(SortBy.PERF)

    def partition(self, proposal: list[Any], storage_constraint: Any, **keywords: Any) -> Any:
        self._room = np.array([_bytes(device.storage) for device in storage_constraint.devices])
        return super().partition(proposal, storage_constraint, **keywords)

    def refine(self, plan: list[Any]) -> list[Any]:
        shards = [shard for option in plan for shard in option.shards]
        is_movable = [
            option.partition_by == "device" and option.compute_kernel != "key_value"
            for option in plan
            for _ in option.shards
        ]
        ranks = balanced(
            np.array([shard.rank for shard in shards]),
            np.array([_passes_ms(shard.perf) for shard in shards]),
            np.array([_bytes(shard.storage) for shard in shards]),
            np.flatnonzero(is_movable),
            self._room,
        )
        for shard, rank in zip(shards, ranks.tolist(), strict=True):
            shard.rank = rank
        return plan


def _bytes(storage: Any) -> list[float]:
    return [float(getattr(storage, kind, 0)) for kind in ("hbm", "ddr", "ssd")]


def _passes_ms(perf: Any) -> tuple[float, float]:
    backward_ms = perf.bwd_compute + perf.bwd_comms
    return perf.total - backward_ms, backward_ms


def balanced(ranks: Ints, costs: Floats, sizes: Floats, movable: Ints, room: Floats) -> Ints:
    """Each shard's new rank. `costs` are by shard and pass, and `sizes` by shard and memory.

    It swaps shards while that lowers the sum of the squares of the ranks' passes. Unlike the
    slowest pass, that sum also falls where two ranks are equally slow.
    """
    count, world_size = len(ranks), len(room)
    # Each rank also holds an empty shard, so that a move is a swap too.
    places = np.concatenate([ranks, np.arange(world_size)])
    costs, sizes = (np.pad(each, ((0, world_size), (0, 0))) for each in (costs, sizes))
    partners = np.concatenate([movable, np.arange(count, len(places))])
    loads, free = np.zeros((world_size, 2)), room.copy()
    np.add.at(loads, places, costs)
    np.subtract.at(free, places, sizes)
    step_before, has_swapped = loads.max(axis=0).sum(), True
    while has_swapped:
        has_swapped = False
        for shard in movable:
            here, there = places[shard], places[partners]
            cost, size = costs[shard] - costs[partners], sizes[shard] - sizes[partners]
            gains = (cost * (loads[here] - loads[there] - cost)).sum(axis=1)
            gains *= ((size <= free[there]) & (-size <= free[here])).all(axis=1)
            best = gains.argmax()
            if gains[best] > _LEAST_GAIN * np.square(loads).sum():
                loads[[here, there[best]]] += [-cost[best], cost[best]]
                free[[here, there[best]]] += [size[best], -size[best]]
                places[shard], has_swapped = there[best], True
                if partners[best] < count:
                    places[partners[best]] = here
    return places[:count] if loads.max(axis=0).sum() < step_before else ranks
