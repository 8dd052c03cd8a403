"""This package describes where a run came from, and keeps secrets out of that."""
