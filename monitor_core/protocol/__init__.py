"""What client and server say to each other, without I/O or JAX.

docs/formats/frame.md describes it.
"""
