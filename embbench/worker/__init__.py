"""Inside a worker process: its messages, the phases, verification and sampling."""
