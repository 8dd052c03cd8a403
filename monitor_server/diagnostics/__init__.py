"""Decides when the server examines runs and does other slow reading, and keeps the results."""
