"""The devices, and how each is timed."""
