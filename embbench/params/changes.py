"""How a job's sizes change over its steps: drift, the worst step, and the busiest rank."""

import math
from statistics import NormalDist

import numpy as np

from embbench.params.stats import moments_by_row
from embbench.workload.draws import Ints
from embbench.workload.inputs import steps_of
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes, StepWork
from embbench.workload.summary import OwnerLoad, Params, WorstStep

_ERROR_RATE = 0.01  # of naming one of several ranks that are alike
# A rank is named only if it is the busiest this many times as often as its share. In a long job a
# much smaller excess is beyond chance, and does not matter.
_TIMES_ITS_SHARE = 1.5


def drifts(sizes: Ints) -> list[float | None]:
    """Each feature's mean in the last tenth of the steps, over its mean in the first tenth."""
    if len(sizes) < 2:
        return [None] * sizes.shape[1]
    tenth = max(1, len(sizes) // 10)
    first, last = (part.mean(axis=(0, 2)).tolist() for part in (sizes[:tenth], sizes[-tenth:]))
    return [after / before if before else None for before, after in zip(first, last, strict=True)]


def worst_step(workload: Workload, work: StepWork, typical: int) -> WorstStep:
    """`typical` is the typical step's position."""
    worst = work.worst()
    rank = int(work.by_rank[worst].argmax())
    by_feature = work.by_feature(rank)
    usual = np.median(by_feature, axis=0)
    feature = int((by_feature[worst] - usual).argmax())
    return WorstStep(
        rank,
        float(work.by_rank[worst, rank]),
        float(work.by_rank[typical].max()),
        workload.feature_name(feature),
        float(by_feature[worst, feature]),
        float(usual[feature]),
        work.steps.sizes[worst].tolist(),
    )


def times_busiest(work: StepWork) -> list[int]:
    """For each rank, the steps in which it had more work than any other."""
    is_most = work.by_rank == work.by_rank.max(axis=1, keepdims=True)
    counts: list[int] = is_most[is_most.sum(axis=1) == 1].sum(axis=0).tolist()
    return counts


def often_busiest(times: list[int], steps: int) -> int | None:
    """The rank that is the busiest again and again, by a one-sided binomial test."""
    ranks, most = len(times), max(times)
    if ranks < 2:
        return None
    expected = steps / ranks
    spread = math.sqrt(expected * (1 - 1 / ranks))
    beyond_chance = expected + 0.5 + spread * NormalDist().inv_cdf(1 - _ERROR_RATE / ranks)
    return times.index(most) if most >= max(beyond_chance, _TIMES_ITS_SHARE * expected) else None


def owner_loads(job: StepSizes, params: Params, first_rank: int = 0) -> list[OwnerLoad]:
    assert job.by_owner is not None
    is_typical, is_worst = job.numbers == params.typical_step, job.numbers == params.worst_step
    return [
        OwnerLoad(rank, int(own.sum()), int(own[is_typical].sum()), int(own[is_worst].sum()))
        for rank, own in enumerate(job.by_owner.T, first_rank)
    ]


def columns_by_step(workload: Workload) -> dict[str, np.ndarray]:
    """Figures of each step's matrix, and its work in all and on its busiest rank."""
    job = steps_of(workload)
    cells, work = job.sizes.reshape(len(job), -1), StepWork(job, workload.bag_size)
    return {
        "step": job.numbers,
        **{f"batch_size_{name}": column for name, column in moments_by_row(cells).items()},
        "work": work.by_rank.sum(axis=1),
        "busiest_rank": work.by_rank.argmax(axis=1),
        "busiest_rank_work": work.by_rank.max(axis=1),
    }
