"""These are the parts of a run that is being written: its commits, its writers, their silence."""
