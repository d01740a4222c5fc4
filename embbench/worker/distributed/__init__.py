"""A worker as one rank of `dist`."""
