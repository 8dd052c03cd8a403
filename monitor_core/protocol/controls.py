"""Controls are what a server asks of a running loop, such as that it stop.

Every receipt carries the whole record of them, and every heartbeat names those that the writer's
loop would heed. The code in between passes both on without knowing what they mean.

A server also tells a writer what it has found in the run. The writer decides whether to stop on it.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Self

from pydantic import Field

from monitor_core.protocol.records import Count, Name, Record, Scope, Seconds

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


class Alert(Record):
    """Tells a writer of a finding."""

    scope: Scope
    attempt: Count
    """The latest of its series. In another attempt or fit, the same finding is a new one."""
    text: str
    advice: str = ""


@dataclass(frozen=True)
class Converged:
    """A condition for ``run(stop_on=[...])``, which holds once a sampler has drawn enough.

    >>> import monitor_client as mc
    >>> mc.Converged(ess=1000)
    Converged(ess=1000, r_hat=1.01)

    Args:
        ess: The least bulk and tail ESS, over all chains, of every element that varies.
        r_hat: The highest R-hat of those elements.
    """

    ess: float = 400
    r_hat: float = 1.01

    def __post_init__(self) -> None:
        for name, value, lowest, usual in (
            ("ess", self.ess, 0, 400),
            ("r_hat", self.r_hat, 1, 1.01),
        ):
            fix = f"Converged(): {name} must be a finite number above {lowest}, such as {usual}"
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{fix}, not {value!r}.")
            if not lowest < float(value) < math.inf:
                raise ValueError(f"{fix}, not {value!r}.")


class Convergence(Record):
    """Tells a writer that its ``Converged`` has held on two checks in a row."""

    series: tuple[Name, ...]
    chains: Count
    draws: Count
    """In each chain."""
    ess: float
    r_hat: float
    until: Seconds
    """The ``wall_time`` of the latest draw. It says nothing of a fit that began after that."""
