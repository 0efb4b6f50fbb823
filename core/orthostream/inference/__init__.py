"""Intervals, and when the data can support them."""
