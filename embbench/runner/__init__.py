"""The application: plans cases, drives workers and collects results. Also the Python API."""
