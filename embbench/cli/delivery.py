"""Prints a command's result, and gives its exit code."""

from embbench import exits
from embbench.analysis.comparison import Comparison
from embbench.cli.output import Printable, emit, emit_report, say
from embbench.render.comparison_view import comparison_rows, comparison_view
from embbench.runner.saving import Outcome


def deliver_report(outcome: Outcome, output_format: str) -> int:
    emit_report(outcome.reports[0], output_format)
    return conclude(outcome)


def conclude(outcome: Outcome) -> int:
    outcome.check_saved()
    for path in outcome.saved:
        say(f"Saved {path}")
    if outcome.is_interrupted:
        say("Interrupted.", "warning")
        return exits.INTERRUPTED
    cases = [case for report in outcome.reports for case in report.cases]
    return exits.FAILED if any(case.status == "failed" for case in cases) else exits.OK


def deliver_comparison(comparison: Comparison, output_format: str, *, strict: bool) -> int:
    result = Printable(
        comparison,
        lambda: comparison_view(comparison),
        lambda: comparison_rows(comparison),
    )
    emit(result, output_format)
    if comparison.has_regression:
        return exits.FAILED
    return exits.INCONCLUSIVE if strict and comparison.is_inconclusive else exits.OK


def bisect_code(comparison: Comparison) -> int:
    """A commit that is broken or undecided is skipped, not blamed."""
    verdicts = {case.verdict for case in comparison.cases} - {"new"}
    if "slower" in verdicts:
        return exits.FAILED
    return exits.OK if verdicts and verdicts <= {"unchanged", "faster"} else exits.BISECT_SKIP
