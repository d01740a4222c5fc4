"""TorchRec's planner statistics as a WORKLOAD."""
