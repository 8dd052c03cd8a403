"""This package holds the JAX primitives that reach the host from traced code, and lowers them."""
