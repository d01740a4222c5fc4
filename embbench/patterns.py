"""Patterns for case ids, as --case and --tolerance take them."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from embbench.errors import UserError
from embbench.options import option


def matching(pattern: str, case_ids: Iterable[str]) -> list[str]:
    """Only * and ? are special, since swept names hold brackets."""
    return fnmatch.filter(case_ids, pattern.replace("[", "[[]"))


def chosen_ids(patterns: Iterable[str], case_ids: Sequence[str], flag: str = "--case") -> set[str]:
    """Each pattern must match some. Without patterns, all are chosen."""
    chosen = set()
    for pattern in patterns:
        if not (found := matching(pattern, case_ids)):
            example = f"; ids look like {case_ids[0]!r}" if case_ids else ""
            raise UserError(f"{flag}: {pattern!r} matches no case{example}")
        chosen.update(found)
    return chosen or set(case_ids)


def case_option() -> Any:
    return option(
        (),
        lambda patterns: tuple(map(str, patterns)),
        "Only the cases that match, such as '*/torch/step'. A case is workload/backend/phase.",
        "PATTERN",
        keyword="case",
        repeatable=True,
    )
