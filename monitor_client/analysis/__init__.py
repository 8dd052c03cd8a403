"""What a run's rows mean. The reader and the server share it, and it does no I/O of its own."""
