"""Stores the runs of other tools. Nothing here imports JAX."""
