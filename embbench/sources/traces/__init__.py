"""Files of real batches: reading them, describing them as workloads, and replaying them."""
