"""This package knows JAX. It turns a call in traced code into packed rows on the host."""
