"""Whether a run is healthy, and if not, where it went wrong."""
