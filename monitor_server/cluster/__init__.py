"""Lets several servers share a bucket or a folder. It extends ``runs`` and ``ingest``.

The server that holds a run's lease *leads* it, and is the only one to write it. The others forward
its writers and requests to that one, and *follow* its ledger. Leases and messages go over a *bus*:
Valkey for a bucket, and files for a folder. A bucket's server without Valkey has a bus of its own,
so it gets every lease, and only the bucket's fence keeps it from another server.
"""
