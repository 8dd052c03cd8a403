"""Reads a run back, from a folder, a server or a bucket. Nothing here imports JAX."""
