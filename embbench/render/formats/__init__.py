"""Blocks and rows as text for a terminal, a page, a spreadsheet or another tool."""
