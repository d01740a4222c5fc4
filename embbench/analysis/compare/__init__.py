"""From two sets of reports to verdicts and an exit code."""
