"""This package takes packed rows through a queue, a writer, a spool and a sender to the server."""
