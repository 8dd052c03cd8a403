"""Sends a found run down the path that every row takes: frames, a spool, and the server.

Its id follows from its content. So a second import finds the first, and adds only what is new.
"""

import hashlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monitor_client import connection
from monitor_client.importing.found import FoundRun
from monitor_client.reading.sources import Served
from monitor_client.recording import sync
from monitor_client.recording.spool import Spool, SpoolHeader
from monitor_client.recording.writer import split_into_frames
from monitor_core.protocol import frame
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.messages import Hello, Origin
from monitor_core.protocol.records import Block, Ending, FrameMetadata, RunUpdate, Series
from monitor_core.settings import Server
from monitor_core.store.reader import RunReader

_WRITER = "import"
_SERIES_COMPARED = 8


class Stored(NamedTuple):
    id: str
    rows: int
    """Those that were new."""
    is_new: bool


def store(run: FoundRun, server: Server, command: Sequence[str], taken: Container[str]) -> Stored:
    """``taken`` has the ids of the other runs of this import."""
    origin = Origin(
        started=run.started, config=run.config, command=tuple(command), versions=run.versions
    )
    run_id, earlier = _place_for(run, server, taken)
    hello = Hello(run=run_id, writer=_WRITER, name=run.name, live=False, origin=origin)
    if _send(server, hello, _frames(run, earlier)) == "left":
        # It was deleted. What the bin still has of it comes back, and the rest is then added.
        _send(server, hello, iter([Frame(1, (), FrameMetadata())]), restore=True)
        return store(run, server, command, taken)._replace(is_new=True)
    return Stored(run_id, sum(map(len, _new_blocks(run, earlier))), earlier is None)


def _place_for(
    run: FoundRun, server: Server, taken: Container[str]
) -> tuple[str, RunReader | None]:
    """Logs that were copied and then continued begin alike, and still each get an id."""
    stem = f"imported-{hashlib.sha256(run.identity).hexdigest()[:12]}"
    for run_id in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
        if run_id in taken:
            continue
        if connection.lacks_run(server, run_id):
            return run_id, None
        if _agree(run, earlier := RunReader(Served(server, run_id))):
            break
    return run_id, earlier


def _by_series(run: FoundRun) -> dict[Series, list[Block]]:
    found: dict[Series, list[Block]] = {}
    for block in run.blocks:
        found.setdefault(block.series, []).append(block)
    return found


def _agree(run: FoundRun, earlier: RunReader) -> bool:
    """Whether the longest series that both have are the same in the last row that both have."""
    own = _by_series(run)
    names = {series.name for series in own}
    shared = [each for each in earlier.series.values() if each.name in names]
    for stored in sorted(shared, key=lambda each: -each.rows)[:_SERIES_COMPARED]:
        if not (blocks := own.get(stored.series)):
            return False
        at = min(stored.rows, sum(map(len, blocks))) - 1
        row = next(_after(blocks, at))[:1]
        columns = (stored.index["step"], *stored.leaves)
        for column, values in zip(columns, (row.columns[0], *row.values), strict=True):
            found = column.read(slice(at, at + 1))
            if not np.array_equal(found, values, equal_nan=values.dtype != object):
                return False
    return True


def _after(blocks: list[Block], rows: int) -> Iterator[Block]:
    for block in blocks:
        if rows < len(block):
            yield block[max(rows, 0) :]
        rows -= len(block)


def _new_blocks(run: FoundRun, earlier: RunReader | None) -> Iterator[Block]:
    stored = Counter(
        {each.series: each.rows for each in earlier.series.values()} if earlier else {}
    )
    for series, blocks in _by_series(run).items():
        yield from _after(blocks, stored[series])


def _frames(run: FoundRun, earlier: RunReader | None) -> Iterator[Frame]:
    """None at all if the run is stored whole. What a user has changed since stays as it is."""
    record = earlier.record if earlier else None
    writer = record.commit.writers.get(_WRITER) if record else None
    known = record.config if record and isinstance(record.config, dict) else {}
    added = {name: value for name, value in run.config.items() if name not in known}
    described = {k: v for k, v in run.described.items() if not (record and k in record.described)}
    parts = list(split_into_frames(_new_blocks(run, earlier)))
    if writer and writer.ending and not parts and not added:
        return
    numbers = itertools.count(writer.frame + 1 if writer else 1)
    revisions = (RunUpdate(config=added),) if earlier and added else ()
    metadata = FrameMetadata(time=run.ended, described=described, revisions=revisions)
    yield Frame(next(numbers), (), metadata)
    for blocks in parts:
        yield Frame(next(numbers), tuple(blocks), FrameMetadata())
    yield Frame(next(numbers), (), FrameMetadata(flush=True, ending=Ending(status="finished")))


def _send(server: Server, hello: Hello, frames: Iterator[Frame], restore: bool = False) -> str:
    """The spool is not kept: the files that are being imported are the journal."""
    with tempfile.TemporaryDirectory(prefix="jax-monitor-import-") as root:
        spool = Spool(Path(root, hello.run), SpoolHeader(server=server.url, hello=hello))
        try:
            for each in frames:
                if spool.append(each.number, frame.encode(each)) != "disk":
                    raise OSError(
                        f"{hello.name} does not fit in {tempfile.gettempdir()}. Make room there, "
                        "or set TMPDIR to another folder."
                    )
        finally:
            is_empty = spool.close()
        if is_empty:
            return "sent"
        outcome = sync.send(spool.folder, server, restore)
    if outcome.kind != "sent" and (restore or outcome.kind != "left"):
        raise ConnectionError(
            f"{hello.name} could not be stored whole: {outcome.detail}. Import it again, which "
            "goes on from where this ended."
        )
    return outcome.kind
