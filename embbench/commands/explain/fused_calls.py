"""The calls that a cost model is fitted to: random sets of a model's tables and column shards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embbench.commands.explain.table_work import CountedCall
from embbench.report.explanation import TableWork
from embbench.workload.inputs import (
    at_one_step,
    changed,
    part_of,
)
from embbench.workload.model import DIM_MULTIPLE
from embbench.workload.spec import Workload

_MOST_TABLES = 128
_FEW_TABLES = 6
_CUTS = (1, 1, 2, 4)  # into how many column shards a call's tables are cut, of which it takes one
# Filling a huge table on a CPU takes far longer than the calls on it. One of this size already
# misses the caches, and with this many rows for each lookup its ids hardly collide.
_ENOUGH_ELEMENTS = 2**24
_ENOUGH_ROWS_FOR_A_LOOKUP = 8


@dataclass(frozen=True)
class DrawnCall:
    source: str  # the workload whose tables these are
    workload: Workload
    shards: list[tuple[TableWork, int]]  # each one's work and columns


def draw_calls(
    sources: Sequence[CountedCall], layout: str, count: int, *, on_cpu: bool
) -> list[DrawnCall]:
    """Each takes one timed step of one source. The same model always gives the same calls."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(sources)).tolist()
    calls = []
    for number in range(count):
        source = sources[order[number % len(order)]]
        step = int(rng.choice(source.timed_steps))
        tables = _draw_tables(source, step, rng)
        cut = max(_CUTS[number // len(sources) % len(_CUTS)], *map(tables.count, tables))
        dims = [_shard_dim(source.workload.dim[table], cut) for table in tables]
        works = source.works(tables, [step], layout)
        workload = _workload(source, step, tables, dims)
        workload = replace(workload, name=f"{workload.name}.{number}", layout=layout)
        if on_cpu:
            workload = _with_enough_rows(workload, works)
        calls.append(DrawnCall(source.workload.name, workload, list(zip(works, dims, strict=True))))
    return calls


def _draw_tables(source: CountedCall, step: int, rng: np.random.Generator) -> list[int]:
    """Small sets are as likely as large ones, and busy tables are likelier than idle ones.

    Among few tables one may come twice, as two shards. Otherwise what a table adds could not be
    told from a call's fixed cost.
    """
    table_of, dims = source.workload.feature_tables, source.workload.feature_dims
    bags = np.bincount(table_of, source.bags[step])
    elements = np.bincount(table_of, source.lookups[step] * dims)
    chances = (bags > 0) * (
        1 / np.count_nonzero(bags) + bags / bags.sum() + elements / max(1, elements.sum())
    )
    candidates = np.flatnonzero(chances)
    if len(candidates) < _FEW_TABLES // 2:
        candidates = candidates.repeat(2)
    most = min(len(candidates), _MOST_TABLES, max(_FEW_TABLES, len(candidates) // 3))
    size = int(math.exp(rng.uniform(0, math.log(most + 1))))
    chances = chances[candidates] / chances[candidates].sum()
    return sorted(rng.choice(candidates, size, replace=False, p=chances).tolist())


def _shard_dim(dim: int, cut: int) -> int:
    return dim // next(n for n in (cut, 2, 1) if n == 1 or dim % (n * DIM_MULTIPLE) == 0)


def _workload(source: CountedCall, step: int, tables: list[int], dims: list[int]) -> Workload:
    one_step = at_one_step(source.workload, int(source.job.numbers[step]))
    return part_of(one_step, tables, dim=tuple(dims), part=None, job=None)


def _with_enough_rows(workload: Workload, works: list[TableWork]) -> Workload:
    most_lookups = math.ceil(max(work.lookups for work in works))
    cap = max(_ENOUGH_ELEMENTS // max(workload.dim), _ENOUGH_ROWS_FOR_A_LOOKUP * most_lookups)
    if cap >= max(workload.rows):
        return workload
    return changed(workload, max_rows=cap, rows=tuple(min(rows, cap) for rows in workload.rows))
