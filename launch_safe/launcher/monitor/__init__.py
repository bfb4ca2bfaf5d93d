"""Finds out what the ranks are doing, and why they fail or hang."""
