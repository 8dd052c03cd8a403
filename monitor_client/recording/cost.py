"""This module estimates from a loop's callbacks how much of its time monitoring takes."""

from collections import Counter
from typing import Literal, TypeAlias

Delivery: TypeAlias = Literal["eager", "io", "buffer", "block"]
"""How rows reached the host."""

# Most of a call happens before this code runs, so it cannot be timed from here. These are typical
# of a 2.6 GHz core; benchmarks/loop.py prints how close the estimate comes.
_UNSEEN_SECONDS: dict[Delivery, float] = {
    "eager": 150e-6,
    "io": 130e-6,
    "buffer": 8e-6,
    "block": 20e-6,
}
_HINT_SHARE = 0.1
_HINT_AFTER_SECONDS = 1.0
_REMEDIES: dict[Delivery, str] = {
    "eager": "Raise every=, or move the loop into jax.lax.scan and wrap it in mc.buffered.",
    "io": "Wrap the function that holds the loop in mc.buffered, or raise every=.",
    "buffer": "Raise every=, record less, or wrap the function that holds the loop in mc.buffered.",
    "block": "Raise every=, or record less.",
}


class Cost:
    """Callbacks add to it, and the writer reads it. A rare lost update is fine in an estimate."""

    def __init__(self) -> None:
        self._seconds: Counter[tuple[str, str, Delivery]] = Counter()
        self._first: float | None = None
        self._last = 0.0

    def add(self, kind: str, name: str, delivery: Delivery, entered: float, left: float) -> None:
        """``entered`` and ``left`` are the times between which our own code ran."""
        if self._first is None:  # the first call also opens the run
            self._first = self._last = left
            return
        # JAX's share cannot have been longer than the time since the last call.
        unseen = min(_UNSEEN_SECONDS[delivery], max(entered - self._last, 0.0))
        self._seconds[kind, name, delivery] += unseen + left - entered  # type: ignore[assignment]
        self._last = left

    @property
    def share(self) -> float | None:
        """Of the time from the first call to the last, once that is long enough to tell."""
        if self._first is None or self._last - self._first < _HINT_AFTER_SECONDS:
            return None
        return min(sum(self._seconds.copy().values()) / (self._last - self._first), 1.0)

    def hint(self) -> str | None:
        if (share := self.share) is None or share <= _HINT_SHARE:
            return None
        (kind, name, delivery), _ = self._seconds.copy().most_common(1)[0]
        what = f"the {'bar' if kind == 'progress' else 'series'} {name!r}"
        remedy = _REMEDIES[delivery]
        if kind == "counted":
            remedy = f"Pass step=, so that skipped calls stay on the device. {remedy}"
        return f"monitoring takes about {share:.0%} of the loop's time, most for {what}. {remedy}"
