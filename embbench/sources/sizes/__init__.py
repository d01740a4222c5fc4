"""Batch sizes without ids. Logs, tables and arrays yield records, and `job` assembles them."""
