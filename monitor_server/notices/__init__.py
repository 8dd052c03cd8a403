"""Sends notices of a run's findings and its end to the addresses of ``serve --notify``."""
