"""The Python API: a thin front over the commands, as the CLI is."""
