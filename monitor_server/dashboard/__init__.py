"""Computes what the pages show. It only reads runs."""
