"""The first release had no record of controls. This module speaks its dialect, in both directions.

It knew only one control. A flag in receipts and in the commit record asked a writer to stop, and
the heartbeat was a bare word that said whether the loop would heed that.
"""

from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from monitor_core.protocol.controls import STOP, Controls, Heartbeat

_HEEDS_STOP, _HEEDS_NOTHING = "listening", "beat"


class CarriesControls(BaseModel):
    """Writes the flag beside ``controls``, and reads it where they are missing."""

    stop_flag: ClassVar[str]
    """The flag's key in JSON."""

    controls: Controls = Controls()
    flag_only: bool = Field(default=False, exclude=True)
    """Whether this was written by a release without controls."""

    @model_validator(mode="before")
    @classmethod
    def _read_flag(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and cls.stop_flag in fields and "controls" not in fields:
            return fields | {"controls": {STOP: fields[cls.stop_flag]}, "flag_only": True}
        return fields

    @model_serializer(mode="wrap")
    def _write_flag(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {**serialize(self), self.stop_flag: self.controls.stop}


def to_word(heartbeat: Heartbeat) -> str:
    return _HEEDS_STOP if STOP in heartbeat.heeds else _HEEDS_NOTHING


def from_word(text: str) -> Heartbeat | None:
    """None if ``text`` is a JSON object, and so not one of the words."""
    if text.startswith("{"):
        return None
    return Heartbeat(heeds=frozenset([STOP] if text == _HEEDS_STOP else []))
