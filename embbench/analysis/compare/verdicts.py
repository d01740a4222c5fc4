"""From an interval to a verdict."""

from typing import Literal

from embbench.analysis.stats.estimates import Estimate

Verdict = Literal[
    "slower", "faster", "unchanged", "inconclusive", "missing", "new", "fixed", "failed"
]


def judge(estimate: Estimate, tolerance: float) -> Verdict:
    if estimate.low is None or estimate.high is None:
        return "inconclusive"
    if estimate.low > 1 + tolerance:
        return "slower"
    if estimate.high < 1 - tolerance:
        return "faster"
    return "unchanged" if estimate.high <= 1 + tolerance else "inconclusive"
