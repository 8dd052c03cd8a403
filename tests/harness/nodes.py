"""Makes a process a node of a cluster, with its own network, clock, locks and view of files.

The view is a model of what nfs(5) documents. A process remembers that a name was missing until it
opens or changes the folder, and what ``stat`` said until it opens or changes the file. A file that
another process has replaced is stale once.
"""

import ctypes
import errno
import fcntl
import os
import sys
import time
from functools import partial
from typing import NamedTuple

from monitor_core import lease

LOCKS = ("local", "ENOSYS", "ENOLCK")
_CLONE_NEWNET = 0x4000_0000
_stat, _lstat = os.stat, os.lstat
real_time = time.time


class Node(NamedTuple):
    name: str
    skew: float = 0.0
    locks: str = "local"

    def enter(self, shared, isolated=True):
        """``shared`` is the mount. A network of its own takes root's rights."""
        if isolated and sys.platform == "linux":
            ctypes.CDLL(None).unshare(_CLONE_NEWNET)  # even its loopback is down
        lease._machine = lambda: self.name
        time.time = lambda: real_time() + self.skew
        time.time_ns = lambda: int(time.time() * 1e9)
        fcntl.flock = fcntl.lockf = self._lock
        Mount(shared).install()

    def _lock(self, *_):
        """No two of the test's processes share a node's locks, so a local one is always free."""
        if self.locks != "local":
            code = getattr(errno, self.locks)
            raise OSError(code, os.strerror(code))


class Mount:
    def __init__(self, root):
        self._root = f"{root}{os.sep}"
        self._missing, self._stats, self._inodes = {}, {}, {}

    def install(self):
        os.stat, os.lstat = partial(self._stat, _stat), partial(self._stat, _lstat)
        sys.addaudithook(self._on_event)

    def _path(self, given):
        path = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
        return path if path.startswith(self._root) else None

    def _stat(self, real, given, **options):
        if not (path := self._path(given)):
            return real(given, **options)
        self._look_up(path)
        return self._stats.get(path) or self._stats.setdefault(path, real(path, **options))

    def _look_up(self, path):
        folder = self._root[:-1]
        for name in path[len(self._root) :].split(os.sep):
            if name in self._missing.get(folder, ()) or not os.access(f"{folder}/{name}", os.F_OK):
                if f"{folder}/{name}" in self._stats:  # that is remembered too
                    return
                self._missing.setdefault(folder, set()).add(name)
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            folder = f"{folder}/{name}"

    def _on_event(self, event, arguments):
        if event == "open" and (path := self._path(arguments[0])):
            self._on_open(path, arguments[2])
        elif event in ("os.scandir", "os.listdir"):
            self._revalidate(arguments[0])
        elif event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir"):
            for path in filter(None, map(self._path, arguments[:2])):
                self._changed(path)

    def _revalidate(self, given):
        folder = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
        if self._path(folder):
            self._stats.pop(folder, None)
            self._look_up(folder)
        self._missing.pop(folder, None)

    def _on_open(self, path, flags):
        if flags & os.O_CREAT:
            self._changed(path)
            return
        self._stats.pop(path, None)
        self._look_up(path)
        before, self._inodes[path] = self._inodes.get(path), _stat(path).st_ino
        if before not in (None, self._inodes.get(path)) and not _is_folder(path):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)

    def _changed(self, path):
        self._missing.pop(os.path.dirname(path), None)
        for cache in (self._missing, self._stats, self._inodes):
            for key in [key for key in list(cache) if key.startswith(path)]:
                cache.pop(key, None)


def _is_folder(path):
    return os.access(f"{path}/.", os.F_OK)
