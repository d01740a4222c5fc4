"""Specs, presets, the VBE layout, seeded batches and byte counts."""
