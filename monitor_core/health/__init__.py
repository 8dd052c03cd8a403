"""Finds what is wrong with a run. The checks read a view of it, and need no server."""
