"""Patterns for case ids, as --case and --tolerance take them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from embbench.errors import UserError
from embbench.options import option


def matches(pattern: str, case_id: str) -> bool:
    """Only * and ? are special, since swept names hold brackets."""
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return bool(re.fullmatch(expression, case_id))


def check_each_matches(flag: str, patterns: Sequence[str], case_ids: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(pattern, case_id) for case_id in case_ids):
            example = f"; ids look like {case_ids[0]!r}" if case_ids else ""
            raise UserError(f"{flag}: {pattern!r} matches no case{example}")


@dataclass(frozen=True)
class CaseFilter:
    """Without patterns it keeps every case."""

    patterns: tuple[str, ...] = ()

    def keeps(self, case_id: str) -> bool:
        return not self.patterns or any(matches(pattern, case_id) for pattern in self.patterns)

    def check_each_matches(self, case_ids: Sequence[str]) -> None:
        check_each_matches("--case", self.patterns, case_ids)


def case_option() -> Any:
    return option(
        CaseFilter(),
        lambda patterns: CaseFilter(tuple(map(str, patterns))),
        "Only the cases that match, such as '*/torch/step'. A case is workload/backend/phase.",
        "PATTERN",
        keyword="case",
        repeatable=True,
    )
