"""Prints a comparison, and gives its exit code. It imports SciPy, which `delivery` must not."""

from collections.abc import Mapping
from functools import partial

from embbench import exits
from embbench.analysis.compare.comparison import Comparison
from embbench.analysis.compare.sizes import SizeComparison
from embbench.cli.options import OutputOptions
from embbench.cli.output import emit
from embbench.render.blocks import Text
from embbench.render.views.comparison import comparison_rows, comparison_view
from embbench.render.views.size_comparison import size_comparison_rows, size_comparison_view


def deliver_comparison(
    comparison: Comparison | SizeComparison,
    printing: OutputOptions,
    reruns: Mapping[str, list[Text]] | None = None,
) -> int:
    if isinstance(comparison, SizeComparison):
        view = partial(size_comparison_view, comparison)
        emit(printing, comparison, view, partial(size_comparison_rows, comparison))
        return comparison.exit_code
    view = partial(comparison_view, comparison, reruns, details=printing.details)
    emit(printing, comparison, view, partial(comparison_rows, comparison))
    return comparison.gate.exit_code


def bisect_code(comparison: Comparison) -> int:
    """A commit that is broken or undecided is skipped, not blamed."""
    verdicts = {case.verdict for case in comparison.cases} - {"new"}
    if "slower" in verdicts:
        return exits.FAILED
    is_cleared = comparison.passed and verdicts and verdicts <= {"unchanged", "faster"}
    return exits.OK if is_cleared else exits.BISECT_SKIP
