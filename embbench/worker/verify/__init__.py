"""Holds a kernel against a float64 reference: before, during and after its timing.

`verifier` decides which calls are made and checked. `inputs` is what those calls are given, and
`reference` works out what they should compute. `checks` compares whole calls, and `spots` the
timed ones, within the bounds of `tolerance`. `mistakes` describes a comparison that failed, and
`deferred` looks for work that a kernel does off the clock.
"""
