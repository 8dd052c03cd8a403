"""Opens and closes runs, and sees that they are saved when the process ends."""
