"""What the store's writer, in the server, and its reader, in the client, must agree on."""

from monitor_client.protocol.records import CHAIN, STEP, WALL_TIME, Leaf

FORMAT = 1
INDEX = (STEP, CHAIN, Leaf(path="attempt", dtype="int32", shape=()), WALL_TIME)
"""The columns that come before a series' leaves."""
