"""Keeps in the store which notices each run has had, and which still wait for a recipient.

Every change is atomic there, so a notice is made once, whichever servers think of it. It leaves the
outbox once its recipient has taken it, or refused it for good. So it is sent twice only if that
answer is lost.
"""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, Field, ValidationError

from monitor_core.store.root import Store
from monitor_server import metrics
from monitor_server.concurrency import cancel_all
from monitor_server.notices.recipients import SEND_SECONDS, Notice, Recipient, UndeliveredError

_log = logging.getLogger(__name__)

_NOTE = "notices"
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 300.0
GIVE_UP_SECONDS = 24 * 3600.0
_CLAIM_SECONDS = 2 * SEND_SECONDS
_POLL_SECONDS = 0.5
_PARTING_SECONDS = 2.0
_SENDS_AT_ONCE = 4
"""The most that one recipient is sent at a time."""
_MOST_OF_A_KIND = 10
"""The most notices for one kind of finding, between two endings of a run."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Event:
    topic: str
    """Each topic gets one notice."""
    kind: str
    text: str
    is_ending: bool = False
    episode: float | None = None
    """For a state that can pass and return, which time this is."""
    lasting: bool = False
    """Whether this episode gets a notice even if an earlier one did."""


class _Delivery(BaseModel):
    recipient: str
    notice: Notice
    made: float
    due: float = 0.0
    tries: int = 0
    claimed_until: float = 0.0
    """Until then, a server is sending it and the others leave it alone."""


class _RunOutbox(BaseModel):
    """One run's part of the outbox, as it is stored."""

    told: dict[str, float | None] = Field(default_factory=dict)
    """Each topic that has had a notice, with its episode. The name is a key in the store."""
    counts: dict[str, int] = Field(default_factory=dict)
    waiting: list[_Delivery] = Field(default_factory=list)

    def admit(self, event: Event) -> str | None:
        """The text to send, unless the event has had its notice."""
        if event.topic in self.told and not (event.lasting and self.is_new_episode(event)):
            return None
        if (count := self.counts.get(event.kind, 0) + 1) > _MOST_OF_A_KIND:
            return None
        self.counts = {} if event.is_ending else self.counts | {event.kind: count}
        self.told[event.topic] = event.episode
        last = " More of this kind will be only on its page." if count == _MOST_OF_A_KIND else ""
        return event.text + last

    def is_new_episode(self, event: Event) -> bool:
        return self.told.get(event.topic, event.episode) != event.episode

    def first_for(self, recipient: Recipient) -> _Delivery | None:
        return next(
            (delivery for delivery in self.waiting if delivery.recipient == recipient.name), None
        )


class Outbox:
    def __init__(self, store: Store, recipients: Sequence[Recipient], address: str) -> None:
        self._store = store
        self._recipients = {
            recipient: asyncio.Semaphore(_SENDS_AT_ONCE) for recipient in recipients
        }
        self._address = address
        self._senders: dict[tuple[str, Recipient], asyncio.Task[None]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unsaved: dict[str, bytes] = {}
        """While the store is full. That is just when someone should get a notice."""
        self._failing: set[Recipient] = set()
        self._quiet_until = dict.fromkeys(recipients, 0.0)
        """A recipient that asks for a pause gets it from all runs."""

    async def post(self, run_id: str, events: Sequence[Event]) -> bool:
        """Sends the new events, and all that waits. False if one must first last longer."""
        url = f"{self._address}/runs/{run_id}"

        def add(outbox: _RunOutbox) -> _RunOutbox:
            for event in events:
                if text := outbox.admit(event):
                    id_ = secrets.token_hex(8)
                    notice = Notice(
                        text=f"{text}\n{url}", kind=event.kind, run=run_id, url=url, id=id_
                    )
                    outbox.waiting += [
                        _Delivery(recipient=recipient.name, notice=notice, made=time.time())
                        for recipient in self._recipients
                    ]
            return outbox

        outbox = await self._change(run_id, add)
        for recipient in self._recipients:
            if outbox.first_for(recipient) and (run_id, recipient) not in self._senders:
                self._senders[run_id, recipient] = asyncio.create_task(
                    self._deliver(run_id, recipient)
                )
        return not any(map(outbox.is_new_episode, events))

    async def emptied(self, run_id: str) -> bool:
        """Whether nothing waits for any recipient, after a moment for those that answer."""
        if own := [task for (id_, _), task in self._senders.items() if id_ == run_id]:
            await asyncio.wait(own, timeout=_PARTING_SECONDS)
        return await self._change(run_id, lambda outbox: not outbox.waiting)

    async def close(self) -> None:
        """Gives the sends under way a moment, since the next server would repeat them."""
        if tasks := list(self._senders.values()):
            await asyncio.wait(tasks, timeout=_PARTING_SECONDS)
        await cancel_all(tasks)

    async def _deliver(self, run_id: str, recipient: Recipient) -> None:
        """A run's notices go to a recipient in their order."""
        try:
            while True:
                try:
                    delivery = await self._change(
                        run_id, lambda outbox: outbox.first_for(recipient)
                    )
                    if delivery is None:
                        return
                    if delivery.claimed_until > time.time():
                        await asyncio.sleep(_POLL_SECONDS)
                        continue
                    if (early := self._seconds_until_due(recipient, delivery)) > 0:
                        await asyncio.sleep(min(early, _LONGEST_RETRY_SECONDS))
                        continue
                    async with self._recipients[recipient]:
                        if self._seconds_until_due(recipient, delivery) > 0:
                            continue
                        if not self._store.shared or await self._claim(delivery):
                            done = await self._send(recipient, delivery)
                            await self._settle(delivery, done, self._quiet_until[recipient])
                except OSError:
                    await asyncio.sleep(_FIRST_RETRY_SECONDS)
        finally:
            del self._senders[run_id, recipient]

    def _seconds_until_due(self, recipient: Recipient, delivery: _Delivery) -> float:
        return max(delivery.due, self._quiet_until[recipient]) - time.time()

    async def _claim(self, delivery: _Delivery) -> bool:
        """Keeps other servers from sending it meanwhile."""

        def claim(outbox: _RunOutbox) -> bool:
            if free := delivery in outbox.waiting:
                outbox.waiting[outbox.waiting.index(delivery)].claimed_until = (
                    time.time() + _CLAIM_SECONDS
                )
            return free

        return await self._change(delivery.notice.run, claim)

    async def _send(self, recipient: Recipient, delivery: _Delivery) -> bool:
        """False if it is to be tried again."""
        try:
            await _on_a_daemon(lambda: recipient.send(delivery.notice))
        except Exception as error:
            metrics.ERRORS.labels("notice").inc()
            unforeseen = UndeliveredError(type(error).__name__)  # its text may hold the address
            cause = error if isinstance(error, UndeliveredError) else unforeseen
            details = {"event": "undelivered", "run": delivery.notice.run}
            if cause.final:
                message = "--notify: %s refused a notice (%s), which is dropped. Check the address."
                _log.error(message, recipient.name, cause, extra=details)
                return True
            quiet_until = time.time() + min(cause.wait, GIVE_UP_SECONDS)
            self._quiet_until[recipient] = max(self._quiet_until[recipient], quiet_until)
            if recipient not in self._failing:
                message = "--notify: %s did not take a notice (%s). It is tried again for a day."
                _log.warning(message, recipient.name, cause, extra=details)
            self._failing.add(recipient)
            return False
        self._failing.discard(recipient)
        return True

    async def _settle(self, delivery: _Delivery, done: bool, not_before: float) -> None:
        pause = min(_FIRST_RETRY_SECONDS * 2 ** min(delivery.tries, 32), _LONGEST_RETRY_SECONDS)

        def settle(outbox: _RunOutbox) -> None:
            for own in outbox.waiting:
                if (own.recipient, own.notice) == (delivery.recipient, delivery.notice):
                    own.due = max(time.time() + pause, not_before)
                    own.tries, own.claimed_until = own.tries + 1, 0
                    outbox.waiting = [
                        each for each in outbox.waiting if each is not own or not done
                    ]

        while True:  # to give up would have it sent again
            with suppress(OSError):
                return await self._change(delivery.notice.run, settle)
            await asyncio.sleep(_FIRST_RETRY_SECONDS)

    async def _change(self, run_id: str, change: Callable[[_RunOutbox], _Result]) -> _Result:
        """Raises OSError if the store cannot even be read."""
        outcomes: list[tuple[_Result, bytes]] = []

        def revise(stored: bytes | None) -> bytes | None:
            outbox = _read(self._unsaved.get(run_id, stored))
            outbox.waiting = [each for each in outbox.waiting if not _has_expired(each)]
            outcomes.append((change(outbox), data := outbox.model_dump_json().encode()))
            return None if data == stored or (stored is None and not outbox.told) else data

        async with self._locks.setdefault(run_id, asyncio.Lock()):
            try:
                await asyncio.to_thread(self._store.revise_note, run_id, _NOTE, revise)
                self._unsaved.pop(run_id, None)
            except OSError:
                if not outcomes or self._store.shared:
                    raise
                self._unsaved[run_id] = outcomes[-1][1]
        return outcomes[-1][0]


def _read(stored: bytes | None) -> _RunOutbox:
    try:
        return _RunOutbox.model_validate_json(stored or "{}")
    except ValidationError:
        return _RunOutbox()


def _has_expired(delivery: _Delivery) -> bool:
    if expired := time.time() > delivery.made + GIVE_UP_SECONDS:
        message = "--notify: gave up telling %s of run %s (%s)."
        details = {"event": "undelivered", "run": delivery.notice.run}
        _log.error(
            message, delivery.recipient, delivery.notice.run, delivery.notice.kind, extra=details
        )
    return expired


async def _on_a_daemon(call: Callable[[], None]) -> None:
    """A pool's threads would hold up the server's exit, and commits, while a recipient hangs."""
    future: Future[None] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                call()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="notice", daemon=True).start()
    await asyncio.wrap_future(future)
