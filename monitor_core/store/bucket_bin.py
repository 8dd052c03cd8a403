"""Deletes and restores runs in a bucket, where a server may pause before any request.

A bucket cannot rename, and a deletion has no condition, so a late one could hit a run that has come
back. So all that is known of a deleted run lies in one object, a *stub* in the place of its record,
and each step is one conditional write of that object:

    record ⇄ stub with the record inside (in the bin) → empty stub (deleted for good) → nothing

Objects are deleted only under an empty stub, from which there is no way back. Only a new run with
the same id could still be hit. So a server notes in the run's tombstone that it is *sweeping*, and
no such run is made until it has finished, or has long been silent.
"""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import obstore
from obstore.store import S3Store
from pydantic import ValidationError
from zarr.core.sync import sync

from monitor_core.protocol.layout import METADATA
from monitor_core.store import s3
from monitor_core.store.bucket import BucketRoot, get
from monitor_core.store.fence import put_if, reaching, unique_json
from monitor_core.store.files import (
    BIN,
    BIN_ENTRY,
    BIN_RUN,
    RUN_NOTES,
    TOMBSTONES,
    OutageError,
    SupersededError,
)
from monitor_core.store.record import BinnedRun

_SWEEP_SECONDS = 3600.0
"""For how long a silent server is taken to be sweeping still."""
_PAGE = 1_000


@dataclass(frozen=True)
class _Stub:
    entry: BinnedRun | None = None
    record: bytes | None = None
    """None once the run is deleted for good."""

    def encode(self) -> bytes:
        record = None if self.record is None else self.record.decode(errors="surrogateescape")
        entry = self.entry and self.entry.model_dump()
        return json.dumps({s3.STUB_KEY: entry, "record": record}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "_Stub":
        try:
            fields = json.loads(data)
            entry, record = fields[s3.STUB_KEY], fields["record"]
            kept = None if record is None else record.encode(errors="surrogateescape")
            return cls(entry and BinnedRun.model_validate(entry), kept)
        except (ValueError, KeyError, AttributeError):  # that must not pass for an empty one
            return cls(None, b"")


class BucketBin:
    """A step raises SupersededError if another server was quicker, and has then changed nothing."""

    def __init__(self, root: BucketRoot) -> None:
        self._root = root
        self._bucket: S3Store = root.bucket

    def delete(self, run_id: str, even_running: bool) -> None:
        self._replace_record(run_id, None, even_running)
        self._sweep(run_id)

    def put(self, run: BinnedRun, even_running: bool) -> None:
        self._replace_record(run.id, run, even_running)

    def holds(self, run_id: str) -> bool:
        stub, _ = self._stub(run_id)
        return bool(stub and stub.record is not None)

    def entry(self, run_id: str) -> BinnedRun | None:
        stub, _ = self._stub(run_id)
        return stub.entry if stub else None

    def restore(self, run_id: str) -> None:
        """Its entry under .bin stays, since a late deletion would hide it from a later listing."""
        stub, tag = self._stub(run_id)
        if not stub or stub.record is None:
            raise FileNotFoundError(run_id)
        self._swap(run_id, stub.record.rstrip(), tag)

    def purge(self, run_id: str, expired_by: float | None) -> bool:
        """It also finishes what another server began."""
        stub, tag = self._stub(run_id)
        if stub is None:
            return False
        if stub.record is not None:
            if expired_by is not None and not (stub.entry and stub.entry.expires < expired_by):
                return False
            self._swap(run_id, _Stub().encode(), tag)
        self._sweep(run_id)
        return True

    def make_way(self, run_id: str) -> None:
        """For a new run with the id of one that was deleted for good."""
        if self._is_doomed(run_id):
            self._sweep(run_id)
        if _sweepers(self._root.read(TOMBSTONES, run_id)):
            raise OutageError(
                f"a server may still be deleting the old run {run_id}. Try again when it has "
                "finished, or in an hour"
            )

    def _replace_record(self, run_id: str, entry: BinnedRun | None, even_running: bool) -> None:
        record, tag = sync(get(self._bucket, f"{run_id}/{METADATA}"))
        if record is None or s3.is_stub(record):
            raise FileNotFoundError(run_id)
        if not even_running and _is_running(record):  # it was resumed since the caller looked
            raise SupersededError
        # The one keeps writers out, and the other lets any server find the stub.
        for key in (f"{TOMBSTONES}/{run_id}", f"{BIN}/{run_id}/{BIN_ENTRY}"):
            sync(put_if(self._bucket, key, b"", None))
        self._swap(run_id, _Stub(entry, record if entry else None).encode(), tag)

    def _swap(self, run_id: str, data: bytes, tag: str | None) -> None:
        """With bytes that it never had, so that no earlier ETag holds again."""
        if not sync(put_if(self._bucket, f"{run_id}/{METADATA}", unique_json(data), tag)):
            raise SupersededError

    def _stub(self, run_id: str) -> tuple[_Stub | None, str | None]:
        data, tag = sync(get(self._bucket, f"{run_id}/{METADATA}"))
        if data is None and self._take_in_older(run_id):
            return self._stub(run_id)
        return _Stub.decode(data) if data and s3.is_stub(data) else None, tag

    def _take_in_older(self, run_id: str) -> bool:
        """An earlier release moved the record to .bin, and left no stub."""
        if (record := self._root.read(BIN, f"{run_id}/{BIN_RUN}")) is None:
            return False
        entry = None
        with suppress(ValidationError):
            entry = BinnedRun.model_validate_json(
                self._root.read(BIN, f"{run_id}/{BIN_ENTRY}") or ""
            )
        key, data = f"{run_id}/{METADATA}", unique_json(_Stub(entry, record).encode())
        tag = sync(put_if(self._bucket, key, data, None))
        if tag and self._root.read(BIN, f"{run_id}/{BIN_RUN}") is None:  # it was purged meanwhile
            sync(put_if(self._bucket, key, unique_json(_Stub().encode()), tag))
            self._sweep(run_id)
        return True

    def _is_doomed(self, run_id: str) -> bool:
        return self._stub(run_id)[0] == _Stub()

    def _sweep(self, run_id: str) -> None:
        """After a failure its note stays in the tombstone, since the request may yet land."""
        name = secrets.token_hex(8)

        def note(sweeping: bool) -> None:
            def revise(stored: bytes | None) -> bytes:
                others = {key: at for key, at in _sweepers(stored).items() if key != name}
                return json.dumps(others | ({name: time.time()} if sweeping else {})).encode()

            self._root.revise(f"{TOMBSTONES}/{run_id}", revise)

        record = f"{run_id}/{METADATA}"
        for paths in self._remains(run_id):
            note(sweeping=True)
            if not self._is_doomed(run_id):
                break
            with reaching():
                obstore.delete(self._bucket, paths)
                if paths == [record]:
                    obstore.delete(self._bucket, f"{BIN}/{run_id}/{BIN_ENTRY}")
        note(sweeping=False)

    def _remains(self, run_id: str) -> Iterator[list[str]]:
        """The stub comes last, so that any server can finish."""
        last = (f"{run_id}/{METADATA}", f"{BIN}/{run_id}/{BIN_ENTRY}")
        for folder in (run_id, f"{RUN_NOTES}/{run_id}", f"{BIN}/{run_id}"):
            with reaching():
                for page in obstore.list(self._bucket, f"{folder}/", chunk_size=_PAGE):
                    if paths := [each["path"] for each in page if each["path"] not in last]:
                        yield paths
        yield [last[0]]


def _sweepers(tombstone: bytes | None) -> dict[str, float]:
    """When each server last noted that it is sweeping."""
    since = time.time() - _SWEEP_SECONDS
    with suppress(ValueError, AttributeError, TypeError):
        return {name: at for name, at in json.loads(tombstone or "{}").items() if at > since}
    return {}


def _is_running(record: bytes) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        return bool(json.loads(record)["attributes"]["status"] == "running")
    return False
