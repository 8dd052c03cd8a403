"""Lets several servers share a bucket. It extends ``runs`` and ``ingest``.

The server that holds a run's lease *leads* it, and is the only one to write it. The others forward
its writers and requests to that one, and *follow* its ledger. A server without Valkey has a bus of
its own, so it gets every lease, and only the bucket's fence keeps it from another server.
"""
