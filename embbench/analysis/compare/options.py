"""How cases are judged. It imports no NumPy, since --help reads these declarations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from embbench.errors import UserError, blaming
from embbench.options import option
from embbench.patterns import case_option, chosen_ids, matching
from embbench.workload.values import boolean, choice, number


@dataclass(frozen=True)
class Tolerances:
    default: float = 0.05
    by_pattern: tuple[tuple[str, float], ...] = ()

    @classmethod
    def parse(cls, values: Sequence[object]) -> Self:
        default, by_pattern = cls.default, []
        for text in map(str, values):
            pattern, _, percent = text.rpartition("=")
            with blaming(text):
                value = number(0, 10_000)(percent.strip().removesuffix("%"))
                if 0 < value < 1 and "%" not in percent:
                    raise UserError(
                        f"this could mean {value * 100:g}% or {value:g}%; write one of those"
                    )
            if pattern:
                by_pattern.append((pattern, value / 100))
            else:
                default = value / 100
        return cls(default, tuple(by_pattern))

    def of(self, case_id: str) -> float:
        """The last matching pattern wins."""
        rules = self.among([case_id]).by_pattern
        return rules[-1][1] if rules else self.default

    def check_all_match(self, case_ids: Sequence[str]) -> None:
        chosen_ids(dict(self.by_pattern), case_ids, "--tolerance")

    def among(self, case_ids: Sequence[str]) -> Self:
        """Without the patterns that match none of these."""
        kept = (rule for rule in self.by_pattern if matching(rule[0], case_ids))
        return replace(self, by_pattern=tuple(kept))


@dataclass(frozen=True)
class JudgeOptions:
    tolerances: Tolerances = option(
        Tolerances(),
        Tolerances.parse,
        "The smallest slowdown that counts, in percent. With PATTERN=, only for matching cases.",
        "[PATTERN=]PERCENT",
        keyword="tolerance",
        repeatable=True,
        shown_default="5",
    )
    metric: str = option(
        "both",
        choice("call", "device", "both"),
        "Which time to judge on a GPU: the whole call's, or the device's without launch delays.",
        "call|device|both",
    )
    cases: Sequence[str] = case_option()  # of stored reports
    strict: bool = option(
        False,
        boolean,
        "Exit with 3 unless every case is shown to be within the tolerance.",
    )
    allow_different: bool = option(
        False, boolean, "Judge even if hardware, threads, cache mode, method or inputs differ."
    )
