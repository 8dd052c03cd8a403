"""Diagnostics of a series of draws, by arviz-stats."""
