"""Reading and rebuilding JAX's traced programs."""
