"""The JAX primitives that reach the host from traced code, and how they are lowered."""
