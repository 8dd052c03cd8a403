"""A run as a list knows it, and the keys by which its values are asked for.

A key is a field such as ``name``, ``config.<dotted name>`` for a setting, or ``<result>.last``,
``.min`` or ``.max``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import JsonValue

from monitor_core.analysis import values
from monitor_core.analysis.values import ASPECTS, Number, Results
from monitor_core.protocol.records import Checkout

CONFIG = "config."
FIELDS = ("id", "name", "status", "tags", "note", "commit", "dirty", "rows", "started", "duration")


@dataclass(frozen=True, eq=False)
class Listed:
    id: str
    name: str
    status: str
    started: float
    updated: float
    rows: int = 0
    tags: Sequence[str] = ()
    note: str = ""
    git: Checkout | None = None
    config: JsonValue = None
    results: Results | None = None
    """None while they are not known."""

    @cached_property
    def settings(self) -> Mapping[str, JsonValue]:
        """By their keys."""
        return {CONFIG + name: value for name, value in values.settings_of(self.config).items()}

    @cached_property
    def texts(self) -> Mapping[str, str]:
        """Of its settings."""
        return {key: values.text_of(value) for key, value in self.settings.items()}

    def result(self, key: str) -> Number | None:
        name, _, aspect = key.rpartition(".")
        if self.results and aspect in ASPECTS and (found := self.results.get(name)):
            return values.number_of(found[ASPECTS.index(aspect)])
        return None

    def value(self, key: str) -> str | Number | None:
        """None if it has none. A setting is given as text."""
        if key not in FIELDS:
            return self.texts[key] if key in self.texts else self.result(key)
        if key == "duration":
            return self.updated - self.started
        if key == "tags":
            return ", ".join(self.tags) or None
        if key == "commit":
            return self.git.commit if self.git else None
        if key == "dirty":
            return values.text_of(self.git.dirty) if self.git else None
        found: str | Number = getattr(self, key)
        return None if found == "" else found
