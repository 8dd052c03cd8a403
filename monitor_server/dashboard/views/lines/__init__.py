"""Computes line charts, which show one number for each row against its step or its time."""
