"""This package knows which runs a store has, and holds the state of those that are open."""
