"""A run's live feed, read as a browser reads it."""

import json
import struct

import numpy as np

from harness import wire


def updates(socket, rows=0):
    """Each head with its cells, until the view is whole and has seen this many rows."""
    while True:
        if isinstance(message := socket.recv(60), str):
            assert "failure" not in json.loads(message), message
            continue
        (length,) = struct.unpack_from("<I", message)
        head = json.loads(message[4 : 4 + length])
        yield head, np.frombuffer(message, "<f8", offset=4 + length).reshape(-1, head["stride"])
        if head["rows"] >= rows and not head["loading"]:
            return


def cells(server, run_id, **subject):
    """Those of one panel, for a series so short that they come at once."""
    with wire.open_socket(server, f"api/runs/{run_id}/live") as socket:
        socket.send(json.dumps({"panels": [{"id": 0, "subject": subject}]}))
        ((_, found),) = updates(socket)
    return found


def roles(server, run_id):
    """Once every series has one. A busy server tells them in several turns."""
    count = len(server.run(run_id)["series"])
    with wire.open_socket(server, f"api/runs/{run_id}/live") as socket:
        told = (message["roles"] for message in map(json.loads, socket) if "roles" in message)
        return next(each for each in told if len(each["series"]) == count)
