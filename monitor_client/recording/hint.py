"""Tells the user, once, of a compiled loop that calls the host thousands of times a second."""

from monitor_client.recording.packed import CallSite

_CALLBACKS = 2_000
"""So many within a second are worth a hint."""


class Hint:
    """Callbacks count here, and the writer prints the text. A lost count only delays it."""

    def __init__(self) -> None:
        self.text: str | None = None
        self._counts: dict[tuple[bool, str], tuple[float, int]] = {}
        """For each name, when its present second began, and the callbacks since."""

    def count(self, site: CallSite, now: float) -> None:
        if self.text or not site.compiled or site.compiled.runs < _CALLBACKS:
            return
        began, count = self._counts.get(site.key, (now, 0))
        if now - began < 1:
            self._counts[site.key] = began, count + 1
            return
        self._counts[site.key] = now, 1
        if count >= _CALLBACKS:
            what = f"the {'bar' if site.kind == 'progress' else 'series'} {site.name!r}"
            remedy = "Pass step=, so that skipped calls stay on the device. " * (
                site.kind == "counted"
            )
            self.text = (
                f"{what} made {count:,} calls to the host in one second, and the loop waits for "
                f"each. {remedy}Wrap the function that holds the loop in mc.buffered, or raise "
                "every=."
            )
