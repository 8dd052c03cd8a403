"""The only corner that knows JAX: from a call in traced code to packed rows on the host."""
