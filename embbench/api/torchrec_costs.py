"""Puts measured costs in place of TorchRec's estimates of compute."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)

from embbench.analysis.cost_model import cost_us
from embbench.api.torchrec_balance import BalancingPartitioner
from embbench.errors import UserError
from embbench.lists import grouped
from embbench.report.explanation import CostModel, Explanation, TableTime, TableWork
from embbench.sources.planner.statistics import KERNEL_ENDINGS

_ONLY_IF_FORCED_MS = 1e6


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
