"""Which features' batch sizes or lookups grew or shrank from one set of params to another.

The means are counts over whole periods, so a verdict needs no interval. The exception is a capture
that has each feature's lookups in only some steps.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from embbench import exits
from embbench.analysis.compare.options import Tolerances
from embbench.formats import SIZE_COMPARISON_FORMAT
from embbench.notes import Note
from embbench.workload.summary import FeatureParams, Measure, Params, Stats, distance_between
from embbench.workload.values import distinct_names

SizeVerdict = Literal["grew", "shrank", "unchanged", "new", "missing"]


@dataclass(frozen=True)
class FeatureChange:
    name: str
    verdict: SizeVerdict
    ratio: float | None  # of the means, head over base; None if either lacks one, or base's is 0
    base: Stats | None
    head: Stats | None
    lookups_ratio: float | None = None
    base_lookups: float | None = None  # the mean on one rank in one step
    head_lookups: float | None = None
    measure: Measure | None = None  # by which it grew or shrank: the one that moved more

    @property
    def distance(self) -> float:
        """How far it moved, in either direction. One that came, went or left 0 is the furthest."""
        if self.verdict == "unchanged":
            return 0
        ratio = self.lookups_ratio if self.measure == "lookups" else self.ratio
        return distance_between(1, ratio or 0)


@dataclass(frozen=True)
class SizeComparison:
    format: str = field(default=SIZE_COMPARISON_FORMAT, kw_only=True)
    base: str
    head: str
    features: list[FeatureChange]
    caveats: list[Note]

    @property
    def passed(self) -> bool:
        return all(feature.verdict == "unchanged" for feature in self.features)

    @property
    def exit_code(self) -> int:
        return exits.OK if self.passed else exits.FAILED


def feature_changes(
    base: Mapping[str, Params], head: Mapping[str, Params], tolerances: Tolerances
) -> list[FeatureChange]:
    """Features are matched by name. Two single workloads match, whatever they are called."""
    with_workload = len(base) > 1 or len(head) > 1
    before, after = (_by_name(side, with_workload) for side in (base, head))
    sampling = math.hypot(
        *(max(map(_sampling_error, side.values()), default=0) for side in (base, head))
    )
    return [
        _change(name, before.get(name), after.get(name), tolerances.of(name), sampling)
        for name in before | after
    ]


def _change(
    name: str,
    base: FeatureParams | None,
    head: FeatureParams | None,
    tolerance: float,
    sampling: float,
) -> FeatureChange:
    before, after = (side.batch_size if side else None for side in (base, head))
    if base is None or head is None:
        return FeatureChange(name, "new" if base is None else "missing", None, before, after)
    bags, lookups = (base.batch_size.mean, head.batch_size.mean), _mean_lookups(base, head)
    change = FeatureChange(
        name, "unchanged", _ratio(*bags), before, after, _ratio(*lookups), *lookups
    )
    std = (base.lookups and base.lookups.std) or 0  # not head's, or growth would widen its margin
    measures = zip(get_args(Measure), (bags, lookups), (0, 2 * std * sampling), strict=True)
    moves = [
        replace(change, verdict="grew" if new > old else "shrank", measure=measure)
        for measure, (old, new), least in measures
        if old is not None and new is not None and abs(new - old) > max(old * tolerance, least)
    ]
    return max([change, *moves], key=lambda move: move.distance)


def _ratio(base: float | None, head: float | None) -> float | None:
    return head / base if base and head is not None else None


def _mean_lookups(
    base: FeatureParams, head: FeatureParams
) -> tuple[float, float] | tuple[None, None]:
    """Drawn workloads, and params from before 0.4, have only the bag size of one step."""
    if base.lookups and head.lookups:
        return base.lookups.mean, head.lookups.mean
    if base.bag_size and head.bag_size and base.batch_size.total and head.batch_size.total:
        return base.batch_size.mean * base.bag_size.mean, head.batch_size.mean * head.bag_size.mean
    return None, None


def _sampling_error(params: Params) -> float:
    """Of a feature's mean lookups, in units of their std. It is 0 if every step was counted."""
    if not (params.drift_steps and params.steps):
        return 0
    return math.sqrt(max(0, 1 / params.drift_steps - 1 / params.steps))


def _by_name(workloads: Mapping[str, Params], with_workload: bool) -> dict[str, FeatureParams]:
    names, features = [], []
    for workload, params in workloads.items():
        for feature in params.per_feature:
            names.append(f"{workload}/{feature.name}" if with_workload else feature.name)
            features.append(feature)
    return dict(zip(distinct_names(names), features, strict=True))
