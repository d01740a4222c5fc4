"""A kernel that is a function, as a backend."""
