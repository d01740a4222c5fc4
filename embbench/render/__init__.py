"""Turns results into text and pages, and decides nothing."""
