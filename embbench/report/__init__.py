"""The report's records, reading and atomic writing."""
