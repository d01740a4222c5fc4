"""Each result as blocks and rows, whatever the format."""
