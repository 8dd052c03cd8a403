"""Real parts for tests and benchmarks: a server process, client processes, and a plain reader."""
