"""The only corner that knows FastAPI."""
