"""What must happen before a run is opened under an id that the user has given."""

import json
import re
import reprlib
from contextlib import suppress
from pathlib import Path

from monitor_client import connection, runtime
from monitor_client.lifecycle import active
from monitor_client.recording import sync
from monitor_client.recording.spool import lease_of
from monitor_core import interrupts, lease, settings
from monitor_core.filesystem import when_free
from monitor_core.protocol.layout import LEASES, METADATA
from monitor_core.protocol.messages import ID_PATTERN
from monitor_core.settings import Server

_WHERE = "It is Run.id, the last part of the run's address, and its folder in the store."
_SIGNS_OF_LIFE = 3
"""A server may outlive its job for a while, and take in some last messages."""
_MOST_BEATS = 10


def check_ids(run_id: object, resume: object) -> None:
    if run_id is not None and resume is not None:
        raise ValueError("run(): both id and resume are given. Keep id, which also resumes.")
    if resume is not None and not _is_id(resume):
        raise ValueError(f"run(): resume is {resume!r}, which is not a run's id. {_WHERE}")
    if run_id is not None and not _is_id(run_id):
        like = re.sub(r"[^a-z0-9_-]+", "-", str(run_id).lower()).strip("-_")[:64] or "job-1"
        raise ValueError(
            f"run(): id is {reprlib.repr(run_id)}, which cannot name a run's folder on every file "
            "system. Pass a string of up to 64 lower-case letters, digits, - and _ that begins "
            f"with a letter or a digit, such as {like!r}."
        )


def prepare(run_id: str, server: Server, must_exist: bool) -> None:
    """Raises if the run cannot be opened. The spools of its earlier attempts are sent first, so
    that the server numbers them in order."""
    if not must_exist and any((run.id, run.server) == (run_id, server) for run in active.opened()):
        raise ValueError(f"run(): the run {run_id!r} is open in this process. Close it first.")
    spooled = sync.spools(settings.spool_root(), run_id)
    # The same id in another store is another run.
    stores = {server.store, None} if must_exist else {server.store}
    spooled = [each for each in spooled if sync.store_of(each) in stores]
    if server.store:
        place = Path(server.store, LEASES, run_id)
        holder = lease.held([place, *map(lease_of, spooled)]).get(place)
        # The other processes of a multi-host job may be recording to it already.
        if holder and not must_exist and runtime.process_index() is None:
            _refuse_if_recording(place, holder)
        if (holder := lease.look(place)) and holder.expired:
            holder.evict()  # or the job's server would wait for that again
    for _, outcome in sync.send_all(spooled, server):
        if outcome.kind == "left":
            raise ValueError(f"run(): {run_id!r} cannot be resumed, as {outcome.detail}")
    if must_exist and not spooled and _is_missing(run_id, server):
        where, option = (
            (f"the store {server.store}", "JAX_MONITOR_STORE")
            if server.store
            else (f"the server at {server.url}", "the server's --store")
        )
        raise ValueError(
            f"run(): {where} has no run with the id {run_id!r} to resume. {_WHERE} Check {option} "
            "too."
        )


def count_writers(run_id: str, server: Server) -> int | None:
    """Those that the run has had so far. A server is not asked, since it may be slow to answer."""
    if server.store:
        with interrupts.suppress(OSError, ValueError, LookupError, TypeError):
            try:
                record = when_free(Path(server.store, run_id, METADATA).read_bytes)
            except FileNotFoundError:
                return 0
            return len(json.loads(record)["attributes"]["commit"]["writers"])
    return None


def _is_id(given: object) -> bool:
    return isinstance(given, str) and bool(re.fullmatch(ID_PATTERN, given))


def _refuse_if_recording(place: Path, first: lease.Holder) -> None:
    """If this cannot tell, the server shuts the earlier job out."""
    signs: set[int | None] = set()

    def is_decided(holder: lease.Holder) -> bool:
        with suppress(ValueError, LookupError):  # it has no news yet, or they are torn
            signs.add(json.loads(holder.news)["heard"])
        is_late = holder.beats >= first.beats + _MOST_BEATS
        return None in signs or len(signs) >= _SIGNS_OF_LIFE or is_late

    if lease.watch([place], is_decided) and len(signs - {None}) >= _SIGNS_OF_LIFE:
        raise ValueError(
            f"run(): another process is recording to the run {place.name!r}. Give each job an id "
            "of its own. The processes of one job share a run if they call "
            "jax.distributed.initialize() first."
        )


def _is_missing(run_id: str, server: Server) -> bool:
    if not server.store:
        return connection.lacks_run(server, run_id)
    try:
        when_free(Path(server.store, run_id, METADATA).stat)
    except FileNotFoundError:
        return True
    return False
