"""Reduces a leaf to what fits on a screen, and keeps that up to date as rows arrive."""
