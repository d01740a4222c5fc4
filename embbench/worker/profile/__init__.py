"""What `explain` measures and counts beyond the times."""
