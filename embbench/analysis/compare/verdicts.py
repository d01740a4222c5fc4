"""From an interval to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from embbench.analysis.stats.estimates import Estimate
from embbench.errors import UserError, blaming
from embbench.patterns import CaseFilter, check_each_matches, matches
from embbench.workload.values import choice, number

Verdict = Literal[
    "slower", "faster", "unchanged", "inconclusive", "missing", "new", "fixed", "failed"
]


@dataclass(frozen=True)
class Tolerances:
    default: float = 0.05
    by_pattern: tuple[tuple[str, float], ...] = ()

    @classmethod
    def parse(cls, texts: Sequence[str]) -> Self:
        default, by_pattern = cls.default, []
        for text in texts:
            pattern, _, percent = text.rpartition("=")
            with blaming(f"--tolerance {text}"):
                value = number(0, 10_000)(percent.strip().removesuffix("%"))
                if 0 < value < 1 and "%" not in percent:
                    raise UserError(f"write {value * 100:g}% or {value:g}%, whichever is meant")
            if pattern:
                by_pattern.append((pattern, value / 100))
            else:
                default = value / 100
        return cls(default, tuple(by_pattern))

    def of(self, case_id: str) -> float:
        """The last matching pattern wins."""
        return next(
            (value for pattern, value in self.by_pattern[::-1] if matches(pattern, case_id)),
            self.default,
        )

    def check_all_match(self, case_ids: Sequence[str]) -> None:
        check_each_matches("--tolerance", [pattern for pattern, _ in self.by_pattern], case_ids)

    def among(self, case_ids: Sequence[str]) -> "Tolerances":
        """Without the patterns that match none of these."""
        kept = [one for one in self.by_pattern if any(matches(one[0], name) for name in case_ids)]
        return Tolerances(self.default, tuple(kept))


@dataclass(frozen=True)
class JudgeOptions:
    tolerances: Tolerances = field(default_factory=Tolerances)
    strict: bool = False
    allow_different: bool = False
    metric: str = "both"
    cases: CaseFilter = field(default_factory=CaseFilter)  # of stored reports

    @classmethod
    def parse(
        cls,
        *,
        tolerance: Sequence[str] = (),
        strict: bool = False,
        allow_different: bool = False,
        metric: str = "both",
        case: Sequence[str] = (),
    ) -> Self:
        with blaming("--metric"):
            metric = choice("call", "device", "both")(metric)
        return cls(
            Tolerances.parse(tolerance), strict, allow_different, metric, CaseFilter(tuple(case))
        )


def judge(estimate: Estimate, tolerance: float) -> Verdict:
    if estimate.low is None or estimate.high is None:
        return "inconclusive"
    if estimate.low > 1 + tolerance:
        return "slower"
    if estimate.high < 1 - tolerance:
        return "faster"
    return "unchanged" if estimate.high <= 1 + tolerance else "inconclusive"
