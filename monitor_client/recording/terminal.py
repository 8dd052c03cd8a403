"""What a run shows on stderr while it records: progress bars, findings and a hint."""

import sys
import threading
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from monitor_client import notices
from monitor_client.recording.packed import CallSite
from monitor_core.names import one_line
from monitor_core.protocol.messages import Receipt
from monitor_core.protocol.records import Cause, OverallBar, Scope

_SCREEN_SECONDS = 0.1
_LOG_SECONDS = 10.0
_HINT_CALLBACKS = 2_000
"""So many within a second are worth a hint."""


class SafeTqdm(tqdm):  # type: ignore[type-arg]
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


SafeTqdm.set_lock(threading.RLock())


class Terminal:
    """One line for each bar. Errors of a broken stderr are ignored."""

    def __init__(self) -> None:
        self._meters: dict[str, SafeTqdm] = {}

    def draw(self, name: str, bar: OverallBar, chains: int) -> None:
        with suppress(Exception):
            meter = self._meters.get(name)
            if meter is not None and (meter.total != bar.total or bar.done < meter.n):
                self._meters.pop(name).close()
                meter = None
            if meter is None:
                label = one_line(name)
                meter = self._meters[name] = SafeTqdm(desc=label, total=bar.total, initial=bar.done)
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


def print_above_bars(message: str) -> None:
    """Prints above the bars, also those of a library, and not into them."""
    if not notices.may_draw():
        notices.info(message)
        return
    with suppress(Exception), SafeTqdm.external_write_mode(sys.stderr):
        notices.info(message)


class Alerts:
    """Prints each finding and summary once, though a server sends them on each new connection."""

    def __init__(self) -> None:
        self._printed: set[tuple[Scope, int]] = set()
        self._causes: dict[object, Scope] = {}
        self._summarised: set[object] = set()

    def on_receipt(self, receipt: Receipt) -> None:
        for alert in receipt.alerts:
            if (key := (alert.scope, alert.attempt)) not in self._printed:
                self._printed.add(key)
                if alert.scope not in list(self._causes.values()):
                    _print(f"found {alert.scope.kind}: {alert.text} {alert.advice}")
        for summary in receipt.summaries:
            if summary.fit not in self._summarised:
                self._summarised.add(summary.fit)
                _print(*summary.lines)

    def on_cause(self, cause: Cause) -> None:
        """Prints what ``trace_nans`` has found, which needs no server."""
        if cause.place not in self._causes:
            self._causes[cause.place] = cause.scope
            if not cause.pending:
                _print(*f"found {cause.scope.kind}: {cause.full_text}".split("\n", 1), cause.advice)


def _print(*lines: str) -> None:
    print_above_bars("\n    ".join(one_line(line).rstrip() for line in lines))


class Hint:
    """Notices a compiled loop that calls the host thousands of times a second.

    Callbacks count here without a lock, since a lost count only delays it. The writer prints it.
    """

    def __init__(self) -> None:
        self.text: str | None = None
        self._counts: dict[tuple[bool, str], tuple[float, int]] = {}
        """For each name, when its present second began, and the callbacks since."""

    def count(self, site: CallSite, now: float) -> None:
        if self.text or not site.compiled or site.compiled.runs < _HINT_CALLBACKS:
            return
        began, count = self._counts.get(site.key, (now, 0))
        if now - began < 1:
            self._counts[site.key] = began, count + 1
            return
        self._counts[site.key] = now, 1
        if count >= _HINT_CALLBACKS:
            what = f"the {'bar' if site.kind == 'progress' else 'series'} {site.name!r}"
            remedy = "Pass step=, so that skipped calls stay on the device. " * (
                site.kind == "counted"
            )
            self.text = (
                f"{what} made {count:,} calls to the host in one second, and the loop waits for "
                f"each. {remedy}Wrap the function that holds the loop in mc.buffered, or raise "
                "every=."
            )
