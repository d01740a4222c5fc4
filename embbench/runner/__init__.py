"""The engine: schedules cases, drives workers and collects their results."""
