"""Summaries, intervals, verdicts and trends. No I/O."""
