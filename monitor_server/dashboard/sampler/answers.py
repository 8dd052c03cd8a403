"""Diagnostics for whoever asks: one at a time, and never afresh sooner than their cost allows."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from monitor_server.dashboard.sampler import estimates
from monitor_server.traffic import Traffic

_KEPT = 64
_WAITING = 16
_REST_PER_WORK = 20  # it shares the interpreter with ingest, and often its cores with the loop
_SHORTEST_REST_SECONDS = 1.0
_GIVE_WAY_SECONDS = 10.0


class OverloadedError(Exception):
    def __init__(self) -> None:
        super().__init__("The server is busy with other diagnostics. Try again in a moment.")


@dataclass
class _Answer:
    version: Hashable
    text: "asyncio.Future[str]"
    good_until: float = float("inf")


class Answers:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._answers: dict[Hashable, _Answer] = {}
        self._thread = ThreadPoolExecutor(1, "diagnostics")

    async def get(
        self, key: Hashable, version: Hashable, live: bool, compute: Callable[[], BaseModel]
    ) -> str:
        """As JSON. While a run is ``live``, a recent answer for an earlier ``version`` will do."""
        answer = self._answers.get(key)
        if not answer or not (
            answer.version == version or (live and time.monotonic() < answer.good_until)
        ):
            if sum(not each.text.done() for each in self._answers.values()) >= _WAITING:
                raise OverloadedError
            self._answers.pop(key, None)
            answer = self._answers[key] = self._start(version, compute)
            if len(self._answers) > _KEPT:
                del self._answers[next(iter(self._answers))]
        try:
            return await asyncio.shield(answer.text)
        except Exception:
            self._answers.pop(key, None)
            raise

    def _start(self, version: Hashable, compute: Callable[[], BaseModel]) -> _Answer:
        def work() -> str:
            estimates.arviz()  # its import says nothing of what the next answer will cost
            started = time.monotonic()
            with np.errstate(all="ignore"):
                text = compute().model_dump_json()
            rest = _REST_PER_WORK * (time.monotonic() - started)
            answer.good_until = time.monotonic() + max(rest, _SHORTEST_REST_SECONDS)
            return text

        async def in_a_lull() -> str:
            await self._traffic.lull(_GIVE_WAY_SECONDS)
            return await asyncio.wrap_future(self._thread.submit(work))

        answer = _Answer(version, asyncio.create_task(in_a_lull()))
        return answer
