"""This package sends a spool to a server, during the run or after its process has ended."""
