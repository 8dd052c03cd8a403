"""Serves the HTTP routes and websockets. No other package knows FastAPI."""
