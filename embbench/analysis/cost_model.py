"""What a table costs inside a fused call.

Tables that are timed alone do not add up to their fused call, since each pays a call's fixed cost.
So a call's time is modelled as a fixed cost plus a price for each unit of its tables' work, and the
prices are fitted to measured fused calls. A table's cost is then its work at those prices. A column
shard does all its table's bags and lookups, on fewer columns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from embbench.report.records import CostModel, FusedCall, TableWork
from embbench.workload.draws import Floats
from embbench.workload.spec import Workload

LARGEST_USABLE_ERROR = 0.25
FEWEST_CALLS = 12
# Terms that rise together in every call, such as bags and lookups where all bags have one size,
# cannot be told apart. This slight penalty shares their cost out, where noise would pick one.
_RIDGE = 0.02


@dataclass(frozen=True)
class Observation:
    """A measured call."""

    shards: Sequence[tuple[TableWork, int]]  # each one's work and columns
    forward_us: float
    backward_us: float | None


def _terms(work: TableWork, columns: int) -> dict[str, float]:
    return {
        "feature": work.features,
        "bag": work.bags,
        "bag_column": work.bags * columns,
        "lookup": work.lookups,
        "lookup_column": work.lookups * columns,
        "distinct_row": work.distinct_rows,
        "distinct_row_column": work.distinct_rows * columns,
    }


def cost_us(prices_us: Mapping[str, float], work: TableWork, columns: int) -> float:
    """What a table or a shard adds to a call. The call's own fixed cost is no part of it."""
    return sum(prices_us.get(term, 0) * count for term, count in _terms(work, columns).items())


def is_usable(model: CostModel) -> bool:
    return model.error <= LARGEST_USABLE_ERROR


def fit(backend: str, kind: Workload, calls: Sequence[Observation]) -> CostModel:
    """Each call is held back in turn, and predicted from the others. That gives the error."""
    names = ["call", *_terms(*calls[0].shards[0])]
    terms = ([list(_terms(*shard).values()) for shard in call.shards] for call in calls)
    counts = np.array([[1, *np.sum(of_shards, axis=0)] for of_shards in terms])
    passes = [np.array([call.forward_us for call in calls])]
    if calls[0].backward_us is not None:
        passes.append(np.array([call.backward_us for call in calls]))
    held_back = []
    for number, call in enumerate(calls):
        others = np.arange(len(calls)) != number
        prices = sum(_prices(counts[others], times_us[others]) for times_us in passes)
        measured_us = call.forward_us + (call.backward_us or 0)
        predicted_us = float((counts[number] * prices).sum())
        held_back.append(FusedCall(len(call.shards), round(measured_us, 3), round(predicted_us, 3)))
    error = median(abs(call.predicted_us / call.measured_us - 1) for call in held_back)
    forward, *backward = (
        dict(zip(names, _prices(counts, times_us).tolist(), strict=True)) for times_us in passes
    )
    return CostModel(
        kind.name,
        backend,
        kind.layout,
        kind.placement,
        forward,
        backward[0] if backward else None,
        round(error, 4),
        held_back,
    )


def _prices(counts: Floats, times_us: Floats) -> Floats:
    """Least squares on the relative errors, so that small calls count too. Every price is positive.

    Where calls are nearly all fixed cost, noise can make more work seem to take less time, and the
    best fit is then a price of zero. That means too small to see, and not free: a planner would put
    any number of free tables on one rank. So the terms share at least what the noise could hide,
    which is the standard error of the calls' mean time.
    """
    from scipy.optimize import nnls  # slow to import

    relative = counts / times_us[:, None]
    scales = np.linalg.norm(relative, axis=0)
    scales[scales == 0] = 1
    terms = len(scales)
    system = np.vstack([relative / scales, _RIDGE * np.eye(terms)])
    wanted = np.concatenate([np.ones(len(times_us)), np.zeros(terms)])
    fitted, residual = nnls(system, wanted)
    prices: Floats = np.maximum(fitted, residual / len(times_us) ** 0.5 / terms) / scales
    return prices
