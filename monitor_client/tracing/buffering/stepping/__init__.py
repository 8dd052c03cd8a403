"""This package keeps a jitted step fast when Python calls it in a loop, although it records."""
