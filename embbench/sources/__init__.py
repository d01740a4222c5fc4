"""Other people's files and batches in; live capture."""
