"""Reductions of a leaf to what fits on a screen, kept up to date as rows arrive."""
