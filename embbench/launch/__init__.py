"""Starts, calls and watches workers."""
