"""This module draws bars on stderr, in a terminal, a notebook or a log file."""

import sys
import threading
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from monitor_client import notices
from monitor_core.names import one_line
from monitor_core.protocol.records import Standing

_SCREEN_SECONDS = 0.1
_LOG_SECONDS = 10.0


class Meter(tqdm):  # type: ignore[type-arg]
    """A tqdm without its helper thread and its semaphore, neither of which is safe at exit.

    It draws nothing while stderr is not being read, since the write would never return.
    """

    monitor_interval = 0
    known_rate: float | None = None

    def __init__(self, **options: Any) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        interval = _SCREEN_SECONDS if watched else _LOG_SECONDS
        super().__init__(**{"mininterval": interval, "miniters": 1, **options})

    @property
    def format_dict(self) -> Any:
        fields = super().format_dict
        return {**fields, "rate": self.known_rate or fields.get("rate")}

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if notices.may_draw():
            super().display(msg, pos)

    def clear(self, nolock: bool = False) -> None:
        if notices.may_draw():
            super().clear(nolock)

    def close(self) -> None:
        if notices.may_draw():
            super().close()
        self.disable = True


Meter.set_lock(threading.RLock())


class Terminal:
    """One line for each bar. A broken stderr costs the picture and nothing else."""

    def __init__(self) -> None:
        self._meters: dict[str, Meter] = {}

    def draw(self, name: str, bar: Standing, chains: int) -> None:
        with suppress(Exception):
            meter = self._meters.get(name)
            if meter is not None and (meter.total != bar.total or bar.done < meter.n):
                self._meters.pop(name).close()
                meter = None
            if meter is None:
                label = one_line(name)
                meter = self._meters[name] = Meter(desc=label, total=bar.total, initial=bar.done)
            postfix = f"slowest of {chains} chains" if chains > 1 else ""
            if bar.turns > 1:  # tqdm's own rate knows nothing of the pauses to come
                postfix, meter.known_rate = f"{bar.turns} chains in turn", bar.rate
            meter.set_postfix_str(postfix, refresh=False)
            meter.update(bar.done - meter.n)
            if bar.done == bar.total:
                self._meters.pop(name).close()

    def close(self) -> None:
        with suppress(Exception):
            for meter in self._meters.values():
                meter.close()


def say(message: str) -> None:
    """Prints above the bars, also those of a library, and not into them."""
    if not notices.may_draw():
        notices.say(message)
        return
    with suppress(Exception), Meter.external_write_mode(sys.stderr):
        notices.say(message)
