"""The runs of a store: which exist, which are open, and the state of those being written."""
