"""Which features' batch sizes grew or shrank from one set of params to another.

The means are counts over whole periods and not samples, so a verdict needs no interval.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from embbench import exits
from embbench.analysis.compare.options import Tolerances
from embbench.formats import SIZE_COMPARISON_FORMAT
from embbench.notes.note import Note
from embbench.workload.summary import Params, Stats
from embbench.workload.values import distinct_names

SizeVerdict = Literal["grew", "shrank", "unchanged", "new", "missing"]


@dataclass(frozen=True)
class FeatureChange:
    name: str
    verdict: SizeVerdict
    ratio: float | None  # of the means, head over base; None if either lacks one, or base's is 0
    base: Stats | None
    head: Stats | None


@dataclass(frozen=True)
class SizeComparison:
    format: str = field(default=SIZE_COMPARISON_FORMAT, kw_only=True)
    base: str
    head: str
    features: list[FeatureChange]
    caveats: list[Note] = field(default_factory=list)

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
    return [
        _change(name, before.get(name), after.get(name), tolerances.of(name))
        for name in before | after
    ]


def _by_name(workloads: Mapping[str, Params], with_workload: bool) -> dict[str, Stats]:
    names, sizes = [], []
    for workload, params in workloads.items():
        for feature in params.per_feature:
            names.append(f"{workload}/{feature.name}" if with_workload else feature.name)
            sizes.append(feature.batch_size)
    return dict(zip(distinct_names(names), sizes, strict=True))


def _change(name: str, base: Stats | None, head: Stats | None, tolerance: float) -> FeatureChange:
    if base is None or head is None:
        return FeatureChange(name, "new" if base is None else "missing", None, base, head)
    verdict: SizeVerdict = "unchanged"
    if head.mean > base.mean * (1 + tolerance):
        verdict = "grew"
    elif head.mean < base.mean * (1 - tolerance):
        verdict = "shrank"
    return FeatureChange(name, verdict, head.mean / base.mean if base.mean else None, base, head)
