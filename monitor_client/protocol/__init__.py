"""What client and server say to each other. No I/O and no JAX; see docs/formats/frame.md."""
