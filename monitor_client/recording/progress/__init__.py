"""This package keeps the state of progress bars, and draws them in the terminal."""
