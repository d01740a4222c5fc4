"""A Kineto trace, as torch's profiler saves it, as a WORKLOAD."""
