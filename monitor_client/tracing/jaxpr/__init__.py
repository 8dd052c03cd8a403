"""This package reads JAX's traced programs and runs them with changes. It knows nothing of rows."""
