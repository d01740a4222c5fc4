"""Prints a report, and gives its exit code."""

from embbench import exits
from embbench.cli.options import OutputOptions
from embbench.cli.output import emit_report, say
from embbench.commands.saving import Outcome


def deliver_report(outcome: Outcome, printing: OutputOptions) -> int:
    emit_report(outcome.reports[0], printing, str(outcome.saved[0]) if outcome.saved else None)
    return conclude(outcome)


def announce_saved(outcome: Outcome) -> None:
    outcome.check_saved()
    for path in outcome.saved:
        say(f"Saved {path}")


def conclude(outcome: Outcome) -> int:
    announce_saved(outcome)
    if outcome.is_interrupted:
        say("Interrupted.", "warning")
        return exits.INTERRUPTED
    cases = [case for report in outcome.reports for case in report.cases]
    return exits.FAILED if any(case.status == "failed" for case in cases) else exits.OK
