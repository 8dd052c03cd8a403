"""This package reaches a server or a bucket, and its errors say what to do."""
