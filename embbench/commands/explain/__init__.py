"""`explain`: a run, and the passes that take it apart."""
