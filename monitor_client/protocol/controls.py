"""Controls are what a server asks of a running loop, such as that it stop.

Every receipt carries the whole record of them, and every heartbeat names those that the writer's
loop would heed. The code in between passes both on without knowing what they mean.
"""

from typing import Annotated, Self

from pydantic import Field

from monitor_client.protocol.records import Name, Record

STOP = "stop"
_MOST_CONTROLS = 64


class Controls(Record):
    """A field's default asks for nothing. Its description tells a user how a loop heeds it."""

    stop: bool = Field(
        default=False,
        description="Have its loop test mc.should_stop(), or end its process with Ctrl-C or "
        "SIGTERM, which keeps its rows.",
    )

    @property
    def asked(self) -> tuple[str, ...]:
        """The names of the fields that ask for something."""
        return tuple(self.model_dump(exclude_defaults=True))

    def __or__(self, later: Self) -> Self:
        """All that either asks for. Where both set a field, ``later`` wins."""
        return self.model_copy(update={name: getattr(later, name) for name in later.asked})


class Heartbeat(Record):
    """A writer sends this each second between frames, and at once when it changes."""

    heeds: Annotated[frozenset[Name], Field(max_length=_MOST_CONTROLS)] = frozenset()
    """The names of the controls that its loop would act on just now."""
