"""A lease says which process may write something in a folder that several machines share.

It needs no lock, since a mount may have none or keep them to one node, and it compares no clocks.

    <place>/<holder>/beat

* To *take* it, a process renames a new ``<place>`` into position. That fails unless the old one is
  empty or missing, so there is only ever one holder.
* The holder rewrites ``beat`` all the time. If others see it stand still for long enough, by their
  own clocks, they may remove the holder's folder.
* That is also the *fence*. A holder writes a file by renaming it out of its folder, and deletes one
  by renaming it in. Without the folder neither works, however late it is tried.

So it does no harm to take a live holder for dead.
"""

import hashlib
import os
import platform
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil

from monitor_core import interrupts
from monitor_core.filesystem import is_gone, when_free
from monitor_core.protocol import limits

_BEAT = "beat"
_BEATS_PER_LEASE = 10
_LOOKS_PER_BEAT = 2
_LONGEST_GAP_BEATS = 3
"""A longer gap between two looks means that this process, or the file system, stood still."""
_TRIES = 8


def seconds() -> float:
    """How long a holder may be silent. A file server answers less promptly than Valkey."""
    return 2 * limits.LEASE_SECONDS


def handover_seconds() -> float:
    """How long to wait for a holder to answer or expire, on a file system that may be slow."""
    return 6 * seconds()


def beat_seconds() -> float:
    return seconds() / _BEATS_PER_LEASE


def new_address(role: str = "") -> str:
    """A name for a holder, from which others on its machine can tell whether it is alive."""
    return f"{role}-{secrets.token_hex(4)}-{_machine()}-{os.getpid()}-{_birth(os.getpid())}"


def is_alive(address: str) -> bool | None:
    """None if that cannot be told from here."""
    with suppress(ValueError):
        *_, machine, pid, birth = address.split("-")
        if machine == _machine():
            born = _birth(int(pid))
            return False if born is None else born == birth or None
    return None


@cache
def _machine() -> str:
    """The same for processes that mean the same by a process's number."""
    parts = [platform.node()]
    with interrupts.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        parts += [os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def _birth(pid: int) -> str | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{process.create_time():.0f}"
    except psutil.NoSuchProcess:
        return None
    except psutil.Error:
        return "0"


@dataclass(frozen=True)
class Holder:
    """What this process has seen of a lease's holder."""

    folder: Path
    beat: bytes
    looked_at: float
    beats: int = 0
    """How often the beat was seen to change, since it has been watched."""
    silence: float = 0.0

    @property
    def address(self) -> str:
        return self.folder.name.partition(".")[0]

    @property
    def clock(self) -> float | None:
        """The time of its last beat, by its own clock."""
        with suppress(ValueError):
            return float(self.beat.partition(b"\n")[0])
        return None

    @property
    def news(self) -> bytes:
        """It may be torn, if it was read just as it was written."""
        return self.beat.partition(b"\n")[2]

    @property
    def expired(self) -> bool:
        return self.silence > seconds() or is_alive(self.address) is False

    def evict(self) -> None:
        _remove(self.folder)


class HeldError(Exception):
    def __init__(self, holder: Holder) -> None:
        self.holder = holder


_seen: dict[Path, Holder] = {}


def look(place: Path) -> Holder | None:
    """Writes nothing. A holder on another machine expires only in the course of many looks."""
    known, now = _seen.get(place), time.monotonic()
    if known is None or (beat := _read_beat(known.folder)) is None:
        if (folder := _holder_in(place)) is None:
            _seen.pop(place, None)
            return None
        beat = _read_beat(folder) or b""
        known = known if known and known.folder == folder else Holder(folder, beat, now)
    if beat != known.beat:
        is_recent = now - known.looked_at < seconds()
        known = Holder(known.folder, beat, now, known.beats + 1 if is_recent else 0)
    gap = min(now - known.looked_at, _LONGEST_GAP_BEATS * beat_seconds())
    _seen[place] = known = replace(known, looked_at=now, silence=known.silence + gap)
    return known


def watch(places: Iterable[Path], proves: Callable[[Holder], bool]) -> dict[Path, Holder]:
    """Waits until each lease is free or expired, or ``proves`` holds. Returns those last ones."""
    found: dict[Path, Holder] = {}
    waiting = list(places)
    while True:
        holders = [(place, holder) for place in waiting if (holder := look(place))]
        holders = [(place, holder) for place, holder in holders if not holder.expired]
        found |= {place: holder for place, holder in holders if proves(holder)}
        if not (waiting := [place for place, _ in holders if place not in found]):
            return found
        time.sleep(beat_seconds() / _LOOKS_PER_BEAT)


def held(places: Iterable[Path]) -> dict[Path, Holder]:
    """The leases that live processes hold. Of a dead one on another machine, that takes long."""

    def lives(holder: Holder) -> bool:
        lately = holder.beats and holder.silence < _LONGEST_GAP_BEATS * beat_seconds()
        is_no_copy = holder.folder.suffix == _mark(holder.folder.parent)
        return bool(lately or (is_no_copy and is_alive(holder.address)))

    return watch(places, lives)


class Lease:
    """One term of holding. It is renewed on a thread of its own until ``release``."""

    def __init__(
        self, place: Path, address: str, outranks: Callable[[Holder], bool] = lambda _: False
    ) -> None:
        """Raises HeldError, unless the holder has expired or is one that this ``outranks``."""
        self.folder = place / f"{address}.{secrets.token_hex(4)}{_mark(place)}"
        self.news = b""
        """What others see, from the next beat on."""
        self.lost = False
        self._ended = threading.Event()
        self._beating = threading.Lock()
        self._take(outranks)
        with suppress(RuntimeError):  # Python starts no thread at exit
            threading.Thread(target=self._keep, name="jax-monitor lease", daemon=True).start()

    def renew(self) -> bool:
        """Whether it is still held. Opening a file asks the file server, where a stat may not."""
        try:
            with self._beating:
                data = b"%f\n%s" % (time.time(), self.news)
                with open(
                    os.open(self.folder / _BEAT, os.O_RDWR | os.O_CREAT, 0o666), "wb"
                ) as file:
                    file.write(data)
                    file.truncate()
        except OSError as error:
            self.lost = self.lost or is_gone(error)
        return not self.lost

    def discard(self, path: Path) -> None:
        """Deletes a file or a folder at one stroke, if the lease is still held."""
        trash = self.folder / secrets.token_hex(8)
        when_free(lambda: path.rename(trash))
        shutil.rmtree(trash, ignore_errors=True) if trash.is_dir() else trash.unlink(True)

    def release(self) -> None:
        self._ended.set()
        with self._beating, suppress(OSError):
            self.lost = True
            _remove(self.folder)

    def _take(self, outranks: Callable[[Holder], bool]) -> None:
        place = self.folder.parent
        claim = place.with_name(f".{self.folder.name}")
        for tries_left in reversed(range(_TRIES)):
            if holder := look(place):
                if holder.folder == self.folder:  # NFS may report a rename as failed, once done
                    return
                if not (holder.expired or outranks(holder)):
                    raise HeldError(holder)
                holder.evict()
            with suppress(OSError):  # Windows will not rename over an empty one
                place.rmdir()
            claim.mkdir()
            try:
                (claim / self.folder.name).mkdir()
                claim.rename(place)
                return
            except OSError:
                shutil.rmtree(claim, ignore_errors=True)
                if not tries_left:
                    raise

    def _keep(self) -> None:
        while self.renew() and not self._ended.wait(beat_seconds()):
            pass


def _mark(place: Path) -> str:
    """Tells a lease from its copy, whose holder may be alive and know nothing of it."""
    return f".{zlib.crc32(os.fsencode(place.resolve())):08x}"


def _holder_in(place: Path) -> Path | None:
    try:
        return next((place / name for name in when_free(lambda: os.listdir(place))), None)
    except OSError as error:
        if is_gone(error):
            return None
        raise


def _read_beat(folder: Path) -> bytes | None:
    try:
        return when_free((folder / _BEAT).read_bytes)
    except OSError as error:
        if is_gone(error):
            return None
        raise


def _remove(folder: Path) -> None:
    """Its holder may still be making files in it."""
    for tries_left in reversed(range(_TRIES)):
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.rmdir()
            break
        except OSError as error:
            if is_gone(error):
                break
            if not tries_left:
                raise
    with suppress(OSError):  # unless there is a new holder already
        folder.parent.rmdir()
