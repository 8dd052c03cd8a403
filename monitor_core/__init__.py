"""What a run is: its protocol, its store, what its rows mean, and the checks of its health.

The client and the server both build on it. It imports neither, nor JAX, nor FastAPI.
"""
