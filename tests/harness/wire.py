"""A writer that speaks the protocol by hand, so that tests can also speak it badly."""

import secrets
import time
from dataclasses import replace

import numpy as np
from websockets.sync.client import connect

from monitor_core.protocol import frame, limits, messages
from monitor_core.protocol.messages import Heartbeat, Hello, Origin, Process, Ticket
from monitor_core.protocol.records import Block, Ending, FrameMetadata, Leaf, Series

FINISHED = Ending(status="finished")


def hello(run=None, **fields):
    fields = {"writer": secrets.token_hex(4), "name": "by hand", **fields}
    return Hello(run=run or secrets.token_hex(8), origin=Origin(started=time.time()), **fields)


def ticket(**fields):
    fields = {"key": secrets.token_hex(4), "by_hand": True, "alive": (0, 10), **fields}
    return Ticket(**fields)


def job_hello(index, ticket, **fields):
    """From one process of a multi-host job."""
    plain = hello(ticket=ticket, **fields)
    origin = Origin(started=time.time(), process=Process(job=plain.writer, index=index))
    return plain.model_copy(update={"origin": origin})


def block(steps, values=None, name="x", chain=0):
    """``values`` is an array with a row for each step, or a dict of such arrays."""
    steps = np.asarray(steps, np.int64)
    tree = values if isinstance(values, dict) else {"": steps / 2 if values is None else values}
    leaves = tuple(Leaf(path=p, dtype=a.dtype.name, shape=a.shape[1:]) for p, a in tree.items())
    chains = np.broadcast_to(np.int32(chain), steps.shape)
    return Block(Series(name=name, leaves=leaves), (steps, chains, steps * 1.0, *tree.values()))


def numbers(steps, values, name="x"):
    """A block of Python numbers."""
    return replace(block(steps, np.array(values), name), numbers=frozenset([0]))


def encode(number, *blocks, **news):
    return b"".join(frame.encode(frame.Frame(number, blocks, FrameMetadata(**news))))


def open_socket(server, path, **options):
    url = f"ws://127.0.0.1:{server.port}/{path}"
    return connect(url, proxy=None, max_size=None, max_queue=None, **options)


class Wire:
    def __init__(self, server, greeting=None, **options):
        self.hello = greeting or hello()
        self.id = self.hello.run
        self._opening = open_socket(server, messages.INGEST_PATH, **options)
        self.socket = self._opening.__enter__()
        self.socket.send(self.hello.model_dump_json())
        self.welcome = self.receipt()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._opening.__exit__(*error)

    def send(self, number, *blocks, **news):
        self.send_bytes(encode(number, *blocks, **news))

    def beat(self, *heeds):
        self.socket.send(Heartbeat(heeds=heeds).model_dump_json())

    def send_bytes(self, data):
        for start in range(0, len(data), limits.PIECE_BYTES):
            self.socket.send(data[start : start + limits.PIECE_BYTES])

    def receipt(self, wanted=lambda receipt: True):
        while not wanted(receipt := messages.parse_receipt(self.socket.recv(60))):
            assert not receipt.refusal, receipt.refusal
        return receipt

    def commit(self, number, *blocks, **news):
        self.send(number, *blocks, flush=True, **news)
        self.receipt(lambda receipt: receipt.acked >= number)


def store_run(server, *blocks, **fields):
    with Wire(server, hello(**fields)) as wire:
        wire.commit(1, *blocks, ending=FINISHED)
    return wire.id
