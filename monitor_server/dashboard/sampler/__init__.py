"""Computes the Sampler tab: a table of estimates, and plots of a series of draws."""
