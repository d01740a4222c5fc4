"""`selftest`: checks of the timers and the built-in backends."""
