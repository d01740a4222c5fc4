"""The worker process: verifying, clocks and sampling."""
