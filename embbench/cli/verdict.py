"""Prints a comparison and gives its exit code."""

from dataclasses import asdict

from embbench.analysis.comparison import Comparison
from embbench.cli import exits
from embbench.cli.output import Printable, emit
from embbench.render.comparison_view import comparison_view


def deliver(comparison: Comparison, output_format: str, *, strict: bool) -> int:
    result = Printable(
        comparison, lambda: comparison_view(comparison), lambda: list(map(asdict, comparison.cases))
    )
    emit(result, output_format)
    verdicts = {case.verdict for case in comparison.cases}
    if verdicts & {"slower", "failed", "missing"}:
        return exits.FAILED
    return (
        exits.INCONCLUSIVE
        if strict and ("inconclusive" in verdicts or not comparison.complete)
        else exits.OK
    )
