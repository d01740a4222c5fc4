"""The batch sizes of every step, without ids: logs, arrays and FBGEMM's reporter files."""
