"""Holds a kernel against a float64 reference: before, during and after its timing."""
