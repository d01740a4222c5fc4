"""The plots of an HTML page."""
