"""Starts, calls and watches workers, through a typed client."""
