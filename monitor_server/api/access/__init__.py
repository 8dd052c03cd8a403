"""This package decides who may use the server, and asks a browser for its token."""
