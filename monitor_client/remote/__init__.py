"""Reaching a server or a bucket, with errors that say what to do."""
